//! The limits, and the reading of values and files that every setting shares.

mod limits;
mod text_file;
pub mod values;

pub use limits::{Limits, PARKING};
pub use text_file::TextFile;
pub use values::CHUNK_BYTES;

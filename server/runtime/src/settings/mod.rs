//! The limits, and the reading of values and files that every setting shares.

mod limits;
mod toml_file;
pub mod values;

pub use limits::Limits;
pub use toml_file::TomlFile;
pub use values::CHUNK_BYTES;

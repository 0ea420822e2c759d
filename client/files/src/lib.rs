//! Reads and writes tensors in the files that NumPy, PyTorch, pandas, R and spreadsheets use.
//!
//! [`open`] tells a file's format by its content, and [`Output`] holds the flags that say where results go.

mod archive;
mod atomic_file;
mod content;
mod convert;
mod destination;
mod foreign;
mod graph_inputs;
mod hints;
mod lines;
mod matrix_market;
mod messages;
mod names;
mod npy;
mod open;
mod request;
mod safetensors;
mod stored;
mod table;
mod text;

pub use atomic_file::{AtomicFile, WRITING};
pub use convert::{Conversion, EXACT_IN_F64, Rounding, convert};
pub use destination::{Destination, Output, PieceWriter};
pub use graph_inputs::{misnamed_input, named_extent, named_file, read_input, unique};
pub use hints::{Hints, parse_size};
pub use messages::{UsageError, note};
pub use names::split_name;
pub use open::{open, read};
pub use stored::{Magnitudes, StoredTensor};

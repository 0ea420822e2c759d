//! NVIDIA's libraries: which copies a machine has, and which of them to use.

mod choose;
mod cudnn_parts;
mod file_name;
mod library;
mod places;
mod search;
mod selection;
mod version;

pub(crate) use cudnn_parts::{foreign_parts, load_cudnn, missing_parts};
pub use library::Library;
pub use places::{Origin, Surroundings};
pub use search::{Inventory, LibraryFile};
pub use selection::Selection;
pub(crate) use selection::load_nvrtc;
pub use version::Version;

pub use crate::matmul::{Fault, Faults};

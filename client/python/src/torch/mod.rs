//! What the device for PyTorch does at each operator. In Python, that would take longer than PyTorch's own part of a step.

mod dlpack;
mod macros;
mod storages;

pub use macros::{Macro, Macros};
pub use storages::{contents_at, hold, replace_contents, view_of};

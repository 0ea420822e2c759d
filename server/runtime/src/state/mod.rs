//! The state folder, in which leases and the history of usage outlive the server.

mod folder;
pub(crate) mod record;
mod tensor_file;
mod usage;

pub use folder::StateFolder;
pub(crate) use folder::{Found, NamedFiles, key_of};
pub(crate) use tensor_file::{TensorFile, TensorWriter};
pub use usage::UsageHistory;

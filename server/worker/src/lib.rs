//! The process that owns one device. It is synchronous: one thread takes requests from the front,
//! puts them on streams, and reports each as it finishes.

mod cache;
mod launch;
mod mailbox;
mod memory;
pub mod messages;
mod process;
mod streams;
mod tensors;
mod worker;

pub use mailbox::Mailbox;
pub use process::main;
pub use telegpu_compute::{DeviceInfo, Finding, MemoryReport, Platform, Rates};
pub use telegpu_cuda::DRIVER_NOT_FOUND;

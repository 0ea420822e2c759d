//! Owning types for the driver's objects. None is `Send`: all live on the thread whose context is current.
//!
//! A `Drop` cannot report an error. One that matters has ruined the context, and fails the next call.

mod allocator;
mod card;
mod device;
mod graph;
mod link;
mod memory;
mod module;
mod node;
mod pinned;
mod plain_allocator;
mod stream;
mod stream_pool;

pub use card::Card;
pub use device::{Context, Device};
pub use graph::{Graph, GraphExec};
pub use link::module_bytes;
pub use memory::{DeviceBuffer, Pool};
pub use module::{Geometry, Kernel, Module};
pub use node::Node;
pub use pinned::{PinnedMark, PinnedRange, PinnedStatus};
pub use stream::{Event, Stream};

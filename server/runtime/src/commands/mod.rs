//! The way of a command, from its message to the scheduler.
//!
//! 1. An `attachment` takes a stream's commands in the order of their numbers.
//! 2. A launch that the lease has seen before goes straight on as a `repeat`.
//! 3. Any other command is decoded by `intake`, where a new graph becomes a `checked_graph`.
//! 4. `admit` checks it against the lease's handles and its user's quotas.
//! 5. It runs as a `job`, once the commands that it depends on have been sent.

mod admit;
mod attachment;
mod checked_graph;
mod intake;
mod job;
mod message;
mod repeat;

pub use attachment::Attachment;
pub use message::StreamMessage;

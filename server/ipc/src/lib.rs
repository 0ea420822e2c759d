//! What the server's processes share: the messages between the front and a worker, and how a child is started.

mod child;
mod countdown;
mod mailbox;
pub mod messages;
mod sent_graph;

pub use child::{HEARTBEAT, PRECISION_OVERRIDES, START_LIMIT, cores, own_command};
pub use countdown::{Countdown, step_for};
pub use mailbox::Mailbox;
pub use sent_graph::SentGraph;

/// The front and the worker poll this many times longer while they await the device than they do when it is idle.
pub const SPIN_WHILE_BUSY: u32 = 8;

//! What a lease holds. The commands that change it are in [`crate::commands`].
//!
//! The `registry` keeps each `lease`, from its `opening` on. That has its `handles`, with the `hazards` that order their use, and the launches
//! that it keeps `prepared`. Its `stream` numbers its commands and keeps their `replies`, and its `backlog` bounds
//! the unanswered ones. `life` and `lapsed` say how it ends. By `hibernation` it becomes a `snapshot`, which the registry
//! keeps as a `dormant` lease, also through a `restart`.

mod background;
mod backlog;
mod claim;
mod dormant;
pub(crate) mod fingerprint;
mod finishing;
pub(crate) mod handles;
pub(crate) mod hazards;
pub(crate) mod hibernation;
mod lapsed;
mod lease;
mod life;
mod opening;
pub(crate) mod prepared;
mod registry;
mod replies;
mod restart;
mod snapshot;
pub(crate) mod stream;
mod table;
mod terms;
pub(crate) mod transfer;

pub use background::Background;
pub(crate) use background::keeping_turn;
pub use backlog::{Backlog, Charge};
pub use claim::Claim;
pub use lease::Lease;
pub use registry::Leases;
pub use transfer::Direction;

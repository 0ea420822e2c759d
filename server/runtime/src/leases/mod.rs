//! What a lease holds. The commands that change it are in [`crate::commands`].
//!
//! The `registry` opens a `lease`. That has its `handles`, with the `hazards` that order their use, and the launches
//! that it keeps `prepared`. Its `stream` numbers its commands and keeps their `replies`, and its `backlog` bounds
//! the unanswered ones. `life` and `lapsed` say how it ends.

mod background;
mod backlog;
mod claim;
pub(crate) mod fingerprint;
pub(crate) mod handles;
pub(crate) mod hazards;
mod lapsed;
mod lease;
mod life;
pub(crate) mod prepared;
mod registry;
mod replies;
pub(crate) mod stream;
mod table;
pub(crate) mod transfer;

pub use background::Background;
pub(crate) use background::keeping_turn;
pub use backlog::{Backlog, Charge};
pub use claim::Claim;
pub use lease::Lease;
pub use registry::Leases;
pub use transfer::Direction;

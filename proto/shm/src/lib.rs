//! Memory that two processes share, and a message channel through it.
//!
//! Neither side trusts the other: regions cannot be resized, every access is checked against the
//! region's length, and bytes are copied out before anyone looks at them, except through `Exclusive`.

#![cfg(target_os = "linux")]

mod channel;
mod descriptors;
mod region;
mod ring;
mod tally;

pub use channel::{Channel, RingWatcher, Side};
pub use descriptors::{receive_regions, send_regions};
pub use region::{Exclusive, Region, prefer_huge_pages};
pub use tally::{Payer, Tally};

//! Users, and their quotas.
//!
//! An `account` has an `allowance` for each thing that is counted on the host. Device `memory` is counted in a table
//! that the workers share. What `lapsed` leases hold of either is taken back when somebody needs it.

mod account;
mod allowance;
mod lapsed;
mod memory;

pub use account::{Account, Profile, Quotas, User};
pub use allowance::{Allowance, Share};
pub(crate) use lapsed::{Lapsed, LapsedLease};
pub use memory::{MemoryBook, ParkedCharge, Row};

//! Moves the tensors of idle leases off a device, and brings each back when a command next needs it.
//!
//! A lease has a `residence` on its device, and each of its commands is a `visit` there. A visit that needs memory asks
//! the device's `room`, which parks other residences in the `store`. `turns` keeps the order among those that wait.
//! `siblings` and `own_limits` make room among a user's own tensors. Each tensor knows its `whereabouts`.

mod line;
mod own_limits;
pub(crate) mod parked;
mod reservations;
mod residence;
mod restoring;
mod room;
mod rooms;
mod siblings;
mod store;
mod turns;
mod visit;
pub(crate) mod whereabouts;

pub use reservations::Reservation;
pub(crate) use residence::{Purpose, Residence};
pub use room::{Need, Room};
pub use rooms::Parking;
pub(crate) use store::{Source, Store};
pub(crate) use visit::{Used, Visit};

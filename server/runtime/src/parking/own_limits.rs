//! Keeps a lease small enough to come back whole, and lets tensors come back although their own user's others are in the way.
//!
//! The latter happens only to a lease that has been dormant, since its user may have filled their quota meanwhile,
//! and the quota or the device may have shrunk.

use std::sync::Arc;

use telegpu_graph::{Reason, Result, Size};
use tokio::time::timeout;

use super::residence::{Purpose, Residence};
use super::room::{Room, TIME_TO_INTERRUPT};

impl Residence {
    /// Returns the most that the lease could ever have on its device.
    pub(super) fn largest_size(&self) -> u64 {
        self.scheduler.total_bytes().min(self.user.memory_quota().unwrap_or(u64::MAX))
    }

    fn size(&self) -> u64 {
        self.holdings.device_bytes() + self.holdings.parked_bytes()
    }

    /// Returns whether the lease fits as a whole now, and would not with so many more bytes.
    pub(super) fn may_outgrow(&self, bytes: u64) -> bool {
        self.largest_size().checked_sub(self.size()).is_some_and(|spare| bytes > spare)
    }

    /// A lease that is too large already may grow by what one command can make, since even a write may need an upload or a
    /// temporary tensor. The worker cannot enforce this, because it never sees such a lease whole.
    pub(super) fn check_growth(&self, bytes: u64) -> Result<()> {
        let size = self.size();
        let largest = self.largest_size();
        let mut history = self.history.lock();
        if size <= largest || self.holdings.parked_bytes() == 0 {
            history.least_oversize = None;
            return Ok(());
        }
        let least = history.least_oversize.map_or(size, |earlier| earlier.min(size));
        history.least_oversize = Some(least);
        if (size - least).saturating_add(bytes) <= largest {
            return Ok(());
        }
        let (reason, limit) = match largest < self.scheduler.total_bytes() {
            true => (Reason::QuotaExceeded, "your quota"),
            false => (Reason::OutOfMemory, "the device"),
        };
        Err(reason.error(format!(
            "the command needs {}, and the lease holds {} already, where {limit} now has {} in all; free some tensors",
            Size(bytes),
            Size(size),
            Size(largest)
        )))
    }

    /// Moves some of the user's own tensors out of the way, and returns whether that has made any room.
    pub(super) async fn displace_own(self: &Arc<Self>, room: &Room, lacks_quota: bool) -> bool {
        (lacks_quota && self.displace_a_sibling(room).await) || self.displace_itself().await
    }

    /// Takes one of the user's other idle leases on this device out of their quota.
    async fn displace_a_sibling(self: &Arc<Self>, room: &Room) -> bool {
        let is_sibling = |other: &Arc<Residence>| other.user == self.user && !Arc::ptr_eq(other, self);
        for sibling in room.residences().into_iter().filter(is_sibling) {
            if room.is_idle(&sibling) && sibling.set_aside().await {
                return true;
            }
        }
        false
    }

    /// Parks the lease itself if it cannot fit as a whole, so that each of its tensors can still be used.
    async fn displace_itself(&self) -> bool {
        self.size() > self.largest_size() && self.set_aside().await
    }

    async fn set_aside(&self) -> bool {
        if self.holdings.device_bytes() > 0
            && self.obstacle().is_none()
            && let Ok(gate) = timeout(TIME_TO_INTERRUPT, self.close_gate()).await
        {
            drop(self.park(gate, Purpose::ShortStay).await);
        }
        self.waive_charges()
    }
}

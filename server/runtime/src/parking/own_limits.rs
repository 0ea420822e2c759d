//! Keeps a lease small enough to come back whole, and lets one work that is too large for that already.
//!
//! The latter happens only if the quota or the device has shrunk.

use telegpu_graph::{Reason, Result, Size};

use super::residence::{Purpose, Residence};
use super::room::lasting_obstacle;

impl Residence {
    /// Returns the most that the lease could ever have on its device.
    pub(super) fn largest_size(&self) -> u64 {
        self.scheduler.total_bytes().min(self.user.memory_quota().unwrap_or(u64::MAX))
    }

    pub(super) fn size(&self) -> u64 {
        self.holdings.device_bytes() + self.holdings.parked_bytes()
    }

    /// A lease with nothing parked only seems too large, since its size counts the tensors that the worker has refused.
    pub(super) fn is_too_large(&self) -> bool {
        self.holdings.parked_bytes() > 0 && self.size() > self.largest_size()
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
        if !self.is_too_large() {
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

    /// Parks the lease if it cannot fit as a whole, so that each of its tensors can still be used, and new ones made.
    /// Returns whether that has made any room. It waits for the lease's running commands.
    pub(super) async fn displace_itself(&self) -> bool {
        if !self.is_too_large() {
            return false;
        }
        if self.holdings.device_bytes() > 0 && lasting_obstacle(self).is_none() {
            drop(self.park(self.close_gate().await, Purpose::ShortStay).await);
        }
        self.waive_charges()
    }
}

//! Lists the leases that were not renewed in time. Those who reach a limit may end them.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use telegpu_shm::Payer;

use super::Allowance;

/// What those who need room can do with a lapsed lease.
pub trait LapsedLease: Send + Sync {
    /// Returns `false` once the lease's client is back, or the lease has ended.
    fn is_lapsed(&self) -> bool;

    /// Returns how much of one of its user's allowances the lease takes.
    fn share_of(&self, allowance: &Allowance) -> u64;

    /// Ends the lease if it is still lapsed, and says whether it was.
    fn give_way(&self, to_what: &str) -> bool;

    /// Estimates the device memory for which the lease may be ended, since it cannot be parked.
    fn device_bytes(&self) -> u64 {
        0
    }

    /// Waits until a lease that has ended has let go of its device memory.
    fn released(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

pub struct Lapsed {
    pub lease: Arc<dyn LapsedLease>,
    pub payer: Payer,
    pub device: String,
    pub has_private_worker: bool,
}

#[derive(Default)]
pub struct LapsedLeases {
    /// The leases in the order in which they lapsed, which is also the order in which they are ended.
    entries: Mutex<Vec<Lapsed>>,
}

impl LapsedLeases {
    pub fn add(&self, entry: Lapsed) {
        self.entries.lock().push(entry);
    }

    pub fn remove(&self, lease: &dyn LapsedLease) {
        self.entries.lock().retain(|entry| !std::ptr::addr_eq(&*entry.lease, lease));
    }

    pub fn memory_of(&self, is_wanted: impl Fn(&Lapsed) -> bool) -> u64 {
        let entries = self.entries.lock();
        entries
            .iter()
            .filter(|entry| entry.lease.is_lapsed() && is_wanted(entry))
            .map(|entry| entry.lease.device_bytes())
            .sum()
    }

    pub fn oldest(&self, is_wanted: impl Fn(&Lapsed) -> bool) -> Option<Arc<dyn LapsedLease>> {
        let entries = self.entries.lock();
        let oldest = entries.iter().find(|entry| entry.lease.is_lapsed() && is_wanted(entry));
        oldest.map(|entry| entry.lease.clone())
    }

    /// Returns the oldest lapsed lease that holds memory on this device.
    pub fn oldest_on(&self, device: &str) -> Option<Arc<dyn LapsedLease>> {
        self.oldest(|entry| entry.lease.device_bytes() > 0 && entry.device == device)
    }

    /// Returns the oldest lapsed lease that holds memory for this user.
    pub fn oldest_of(&self, payer: Payer) -> Option<Arc<dyn LapsedLease>> {
        self.oldest(|entry| entry.lease.device_bytes() > 0 && entry.payer == payer)
    }

    /// Ends as few leases, of one user or of any, as make up the shortfall, and none if all of them together would not.
    pub fn give_way_to_limit(
        &self,
        payer: Option<Payer>,
        allowance: &Allowance,
        shortfall: u64,
        limit: &str,
    ) -> bool {
        let entries = self.entries.lock();
        let own = entries
            .iter()
            .filter(|entry| entry.lease.is_lapsed() && payer.is_none_or(|payer| entry.payer == payer));
        let leases = Vec::from_iter(own.map(|entry| entry.lease.clone()));
        drop(entries);

        let shares = Vec::from_iter(leases.iter().map(|lease| lease.share_of(allowance)));
        if shares.iter().sum::<u64>() < shortfall {
            return false;
        }
        let mut freed = 0;
        for (lease, share) in leases.iter().zip(shares) {
            if freed < shortfall && share > 0 && lease.give_way(limit) {
                freed += share;
            }
        }
        freed >= shortfall
    }
}

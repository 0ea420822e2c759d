//! Tells when a device's memory may be short, and makes room in a user's quota by evicting plans. The lapsed leases
//! that cannot be parked are ended here.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use telegpu_graph::{Error, Reason};
use telegpu_ipc::messages::Request;

use super::Scheduler;
use crate::supervisor::Link;
use crate::users::{MemoryBook, User};

const DEVICE_MEMORY: &str = "the need for memory on its device";
const MEMORY_QUOTA: &str = "its user's quota of memory";

/// One part in this many of the memory is left free for workspaces and the allocator's rounding.
const UNACCOUNTED_SHARE: u64 = 32;

/// The front's count of a device's memory can be stale, so it asks the worker before any request for more
/// than the total divided by this.
const LARGE_SHARE: u64 = 8;

/// Other programs take memory too, so an allocation asks the worker if its latest report is older than this.
const REPORT_LIFE: Duration = Duration::from_secs(1);

impl Scheduler {
    /// Returns whether all promised tensors and this much scratch might not fit together, on the device or in
    /// the user's quota.
    pub fn is_memory_tight(&self, user: &User, scratch_bytes: u64) -> bool {
        // Allocated tensors count twice here. At worst, that orders a few commands that need no order.
        let wanted =
            || user.promised_bytes.load(Relaxed).saturating_add(user.memory()).saturating_add(scratch_bytes);
        user.memory_quota().is_some_and(|quota| wanted() > quota - quota / UNACCOUNTED_SHARE)
            || self.room() < scratch_bytes.saturating_add(self.usable_bytes.load(Relaxed) / UNACCOUNTED_SHARE)
    }

    /// Returns whether the front's own count leaves any doubt that this much more fits.
    pub(crate) fn may_lack(&self, bytes: u64) -> bool {
        bytes > self.total_bytes / LARGE_SHARE
            || self.room() < bytes.saturating_add(self.total_bytes / UNACCOUNTED_SHARE)
            || self.is_memory_in_doubt.load(Relaxed)
    }

    pub(crate) fn has_old_report(&self) -> bool {
        self.reported.lock().elapsed() > REPORT_LIFE
    }

    /// After a request has found no memory, the next one looks for room first, whatever the front's count says.
    pub(crate) fn doubt_memory_after(&self, failure: &Error) {
        if failure.reason() == Reason::OutOfMemory && !failure.is_inherited() {
            self.is_memory_in_doubt.store(true, Relaxed);
        }
    }
}

/// Takes back what the user holds in cached plans and lapsed leases, as far as their quota requires.
pub async fn make_room_in_quota(user: &User, bytes: u64, except: Option<&Arc<Link>>) {
    if user.memory_quota().is_some_and(|quota| user.memory().saturating_add(bytes) > quota) {
        evict_plans_elsewhere(user, bytes, except).await;
        give_way_in_quota(user, bytes, except).await;
    }
}

/// Evicts the user's plans from the other workers, if `bytes` more would exceed their quota. A worker evicts
/// its own plans by itself, but cannot reach those of another.
pub(super) async fn evict_plans_elsewhere(user: &User, bytes: u64, except: Option<&Arc<Link>>) {
    if user.memory_quota().is_some_and(|quota| user.memory().saturating_add(bytes) > quota) {
        let others = user
            .book
            .holders(user.payer())
            .into_iter()
            .filter(|link| except.is_none_or(|own| !Arc::ptr_eq(own, link)));
        join_all(others.map(|link| link.request(user.payer(), Request::EvictPlans, ()).wait())).await;
    }
}

/// Ends the oldest lapsed lease on the device, if all of them together hold the `missing` bytes. Says whether it did.
pub async fn end_lapsed_for(book: &MemoryBook, scheduler: &Scheduler, missing: u64) -> bool {
    let device = &scheduler.link.label;
    let would_suffice = book.lapsed.memory_of(|entry| entry.device == *device) >= missing;
    let Some(lease) = book.lapsed.oldest_on(device).filter(|_| would_suffice) else { return false };
    if lease.give_way(DEVICE_MEMORY) {
        lease.released().await;
    }
    true
}

/// Ends lapsed leases on the device until it has this much free.
pub async fn free_on_device(book: &MemoryBook, scheduler: &Scheduler, bytes: u64) {
    // Idle plans count as free memory, since the worker evicts them by itself, and they are cheaper to remake
    // than tensors.
    while let Some(lease) = book.lapsed.oldest_on(&scheduler.link.label)
        && scheduler
            .report()
            .await
            .is_ok_and(|report| report.memory.free + report.cache.evictable_bytes < bytes)
    {
        if lease.give_way(DEVICE_MEMORY) {
            lease.released().await;
        }
    }
}

/// Ends the user's lapsed leases until their quota has room for a request to the worker `asking`. If even all
/// of them would not make room, it ends none.
async fn give_way_in_quota(user: &User, bytes: u64, asking: Option<&Arc<Link>>) {
    let lapsed = &user.book.lapsed;
    let payer = user.payer();
    let Some(quota) = user.memory_quota().filter(|_| lapsed.oldest_of(payer).is_some()) else { return };
    let shortfall = || user.memory().saturating_add(bytes).saturating_sub(quota);
    // Once a worker has answered, it has counted all that was sent to it before.
    let ask_workers = |request: fn() -> Request| {
        let workers = user.book.holders(payer).into_iter().chain(asking.cloned());
        join_all(workers.map(move |link| link.request(payer, request(), ()).wait()))
    };
    ask_workers(|| Request::Report).await;
    if shortfall() > 0 && bytes <= quota {
        ask_workers(|| Request::EvictPlans).await;
    }
    if shortfall() > lapsed.memory_of(|entry| entry.payer == payer) {
        return;
    }
    while shortfall() > 0
        && let Some(lease) = lapsed.oldest_of(payer)
    {
        if lease.give_way(MEMORY_QUOTA) {
            lease.released().await;
        }
        ask_workers(|| Request::Report).await;
    }
}

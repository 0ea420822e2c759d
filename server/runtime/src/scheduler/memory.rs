//! Makes room in a device's memory and in a user's quota, by evicting plans and ending lapsed leases.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use telegpu_graph::{Error, Reason};
use telegpu_ipc::messages::{Report, Request};
use tokio::sync::MutexGuard;

use super::Scheduler;
use crate::supervisor::Link;
use crate::users::{LapsedLease, MemoryBook, User};

const DEVICE_MEMORY: &str = "the need for memory on its device";
const MEMORY_QUOTA: &str = "its user's quota of memory";

/// One part in this many of the memory is left free for workspaces and the allocator's rounding.
const UNACCOUNTED_SHARE: u64 = 32;

/// The front's count of a device's memory can be stale, so it asks the worker before any request for more
/// than the total divided by this.
const LARGE_SHARE: u64 = 8;

/// The device memory that a request is about to take.
#[derive(Clone, Copy)]
pub struct Need {
    pub least: u64,
    pub likely: u64,
}

impl Need {
    pub fn exactly(bytes: u64) -> Self {
        Self { least: bytes, likely: bytes }
    }
}

/// The result of making room for a request. While it is held, no other request can count on the same room.
pub struct Reservation<'a> {
    /// This is `false` if the request would not fit even after every lapsed lease had ended.
    pub may_fit: bool,
    _guard: Option<MutexGuard<'a, ()>>,
}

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

    /// Returns whether lapsed leases may have to end before this much can be allocated.
    pub fn may_need_way(&self, user: &User, bytes: u64) -> bool {
        !user.book.lapsed.is_empty()
            && (bytes > self.total_bytes / LARGE_SHARE || self.is_memory_tight(user, bytes))
    }

    /// Ends lapsed leases if a request needs their memory. The caller must hold the result until it has sent
    /// the request.
    pub async fn make_way(&self, user: &User, need: Need) -> Reservation<'_> {
        if !self.may_need_way(user, need.likely) {
            return Reservation { may_fit: true, _guard: None };
        }
        Box::pin(async {
            let guard = self.making_way.lock().await;
            let with_margin =
                Need { likely: need.likely.saturating_add(self.total_bytes / UNACCOUNTED_SHARE), ..need };
            let may_fit = give_way_in_quota(user, need, Some(&self.link)).await
                && give_way_on_device(&user.book, self, with_margin).await;
            Reservation { may_fit, _guard: Some(guard) }
        })
        .await
    }

    /// Ends one lapsed lease after a request has failed for lack of memory, so that a retry can succeed. This
    /// serves requests whose size only the worker knows.
    pub(crate) fn give_way_after(&self, failure: &Error, user: &User) -> Option<Arc<dyn LapsedLease>> {
        let lapsed = &user.book.lapsed;
        let (lease, cause) = match failure.reason() {
            Reason::OutOfMemory => (lapsed.oldest_on(&self.link.label)?, DEVICE_MEMORY),
            Reason::QuotaExceeded => (lapsed.oldest_of(user.payer())?, MEMORY_QUOTA),
            _ => return None,
        };
        let has_ended = lease.give_way(cause);
        has_ended.then_some(lease)
    }
}

/// Takes back what the user holds in cached plans and lapsed leases, as far as their quota requires.
pub async fn make_room_in_quota(user: &User, bytes: u64, except: Option<&Arc<Link>>) {
    if user.memory_quota().is_some_and(|quota| user.memory().saturating_add(bytes) > quota) {
        evict_plans_elsewhere(user, bytes, except).await;
        give_way_in_quota(user, Need::exactly(bytes), except).await;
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

/// Ends lapsed leases on the device until it has room for a request. If even all of them would not make room,
/// it ends none and returns `false`.
pub async fn give_way_on_device(book: &MemoryBook, scheduler: &Scheduler, need: Need) -> bool {
    let held = book.lapsed.memory_of(|entry| entry.device == scheduler.link.label);
    let has_hope = |report: Report| need.least <= held + report.memory.free + report.cache.evictable_bytes;
    let may_fit = held == 0 || scheduler.report().await.is_ok_and(has_hope);
    if may_fit {
        free_on_device(book, scheduler, need.likely).await;
    }
    may_fit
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
/// of them would not make room, it ends none and returns `false`.
async fn give_way_in_quota(user: &User, need: Need, asking: Option<&Arc<Link>>) -> bool {
    let lapsed = &user.book.lapsed;
    let payer = user.payer();
    let Some(quota) = user.memory_quota().filter(|_| !lapsed.is_empty()) else { return true };
    let shortfall = |bytes| user.memory().saturating_add(bytes).saturating_sub(quota);
    // Once a worker has answered, it has counted all that was sent to it before.
    let ask_workers = |request: fn() -> Request| {
        let workers = user.book.holders(payer).into_iter().chain(asking.cloned());
        join_all(workers.map(move |link| link.request(payer, request(), ()).wait()))
    };
    ask_workers(|| Request::Report).await;
    if shortfall(need.likely) > 0 && need.least <= quota && lapsed.oldest_of(payer).is_some() {
        ask_workers(|| Request::EvictPlans).await;
    }
    if shortfall(need.least) > lapsed.memory_of(|entry| entry.payer == payer) {
        return false;
    }
    while shortfall(need.likely) > 0
        && let Some(lease) = lapsed.oldest_of(payer)
    {
        if lease.give_way(MEMORY_QUOTA) {
            lease.released().await;
        }
        ask_workers(|| Request::Report).await;
    }
    true
}

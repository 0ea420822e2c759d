//! Ends lapsed leases, which were not renewed in time, when their user needs the quota, or if they cannot be parked and
//! others need their memory.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::BoxFuture;
use telegpu_graph::Reason;

use super::Lease;
use super::dormant::{giving_way, log_giving_way};
use crate::scheduler::free_on_device;
use crate::users::{Allowance, Lapsed, LapsedLease, User};

/// How often a device that holds a lapsed lease's memory is asked how much it has free.
const MEMORY_CHECK_PERIOD: Duration = Duration::from_secs(1);
const WORKER_EXIT_CHECK_PERIOD: Duration = Duration::from_millis(10);

/// An upper estimate of the device memory that a private worker takes, apart from its tensors.
const PRIVATE_WORKER_BYTES: u64 = 1 << 30;

/// How much of one of its user's limits a lease takes.
type ShareOf = fn(&Lease) -> u64;

/// Lists the user's limits that a lapsed lease counts against. Each comes with its name for error messages,
/// and a function that measures a lease's share of it.
fn limits_of(user: &User) -> [(&Arc<Allowance>, &'static str, ShareOf); 9] {
    let quotas = &user.quotas;
    [
        (&quotas.leases, "--max-leases", |_| 1),
        (&quotas.private_workers, "--max-private-workers", |lease| lease.kernels.is_some().into()),
        (&quotas.objects, "--max-user-handles", |lease| lease.handles.lock().count() as u64),
        (&quotas.nodes, "the limit on its user's nodes", |lease| lease.handles.lock().graphs.total()),
        (&quotas.shared_bytes, "--max-shared-memory", |lease| {
            lease.regions().iter().map(|region| region.charged_bytes()).sum()
        }),
        (&quotas.calls, "--max-calls", |lease| {
            lease.regions().len() as u64 + u64::from(lease.stream.lock().is_attached())
        }),
        (&quotas.queued_commands, "--max-user-queued-commands", |lease| lease.backlog.commands()),
        (&quotas.queued_bytes, "--max-user-queued-bytes", |lease| lease.backlog.bytes()),
        (&quotas.disk_bytes, "--max-user-disk", |_| 0),
    ]
}

/// Makes the user's lapsed leases give way from now on, whenever one of the user's limits is reached.
pub(crate) fn watch_limits_of(user: &User) {
    for (allowance, limit, _) in limits_of(user) {
        let lapsed = user.book.lapsed.clone();
        let payer = user.payer();
        allowance.reclaim_with(move |allowance, shortfall| {
            lapsed.give_way_to_limit(Some(payer), allowance, shortfall, limit)
        });
    }
}

impl LapsedLease for Lease {
    fn is_lapsed(&self) -> bool {
        self.life.is_lapsed.load(SeqCst)
    }

    fn share_of(&self, allowance: &Allowance) -> u64 {
        let limit = limits_of(&self.user).into_iter().find(|(own, ..)| std::ptr::eq(&***own, allowance));
        limit.map_or(0, |(_, _, share_of)| share_of(self))
    }

    fn give_way(&self, to_what: &str) -> bool {
        if !self.life.is_lapsed.swap(false, SeqCst) {
            return false;
        }
        self.end(Reason::LeaseExpired, giving_way(&self.limits, to_what));
        log_giving_way(&self.user, self.terms.number, to_what);
        true
    }

    fn device_bytes(&self) -> u64 {
        if !self.life.is_unparkable.load(SeqCst) {
            return 0;
        }
        let context_bytes = if self.kernels.is_some() { PRIVATE_WORKER_BYTES } else { 0 };
        context_bytes + self.residence.holdings.device_bytes()
    }

    fn released(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.drained().await;
            while self.kernels.is_some() && self.user.book.has_row_for(&self.scheduler.link) {
                tokio::time::sleep(WORKER_EXIT_CHECK_PERIOD).await;
            }
        })
    }
}

/// Keeps a lease in the list of lapsed leases until it is dropped.
pub(crate) struct LapsedGuard(Arc<Lease>);

impl LapsedGuard {
    pub fn of(lease: &Arc<Lease>) -> Self {
        lease.user.book.lapsed.add(Lapsed {
            lease: lease.clone(),
            payer: lease.user.payer(),
            device: lease.scheduler.link.label.clone(),
            has_private_worker: lease.kernels.is_some(),
        });
        for (allowance, ..) in limits_of(&lease.user) {
            allowance.wake_waiters();
        }
        Self(lease.clone())
    }

    /// Ends the lapsed leases that cannot be parked, on this lease's device, whenever less than half of the device's memory is free.
    pub async fn keep_half_free(&self) -> ! {
        loop {
            // Only the oldest lapsed lease of a device checks its memory, on behalf of all of them.
            let oldest = self.0.user.book.lapsed.oldest_on(&self.0.scheduler.link.label);
            if oldest.is_some_and(|oldest| std::ptr::addr_eq(&*oldest, &*self.0)) {
                // This lease ends first, which drops this future, so a separate task must go on to end the others.
                let lease = self.0.clone();
                let check = tokio::spawn(async move {
                    let half = lease.scheduler.total_bytes() / 2;
                    free_on_device(&lease.user.book, &lease.scheduler, half).await;
                });
                drop(check.await);
            }
            tokio::time::sleep(MEMORY_CHECK_PERIOD).await;
        }
    }
}

impl Drop for LapsedGuard {
    fn drop(&mut self) {
        self.0.user.book.lapsed.remove(&*self.0);
    }
}

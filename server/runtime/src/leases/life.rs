//! How a lease lives: it is renewed, lapses, comes back, and ends.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use humantime::format_duration;
use telegpu_graph::{Error, Reason};

use super::Lease;
use super::hibernation::Occasion;
use super::lapsed::LapsedGuard;
use super::stream::Flow;
use crate::clock;
use crate::parking::Purpose;
use crate::users::LapsedLease;

const LONGEST_IDLE_STEP: Duration = Duration::from_secs(1);
/// How long a lapsed lease's queued commands may go on.
const TIME_TO_FINISH: Duration = Duration::from_secs(10);
/// The pauses between attempts to make a lapsed lease dormant.
const SHORTEST_RETRY: Duration = Duration::from_millis(50);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

impl Lease {
    pub fn renew(&self) {
        if self.life.is_lapsed.swap(false, SeqCst) {
            tracing::debug!(user = self.user.name, lease = self.terms.number, "a lapsed lease is back");
        }
        self.life.renewed.notify_one();
    }

    /// Renews the lease if it has lapsed. Any message from its client does this.
    pub(crate) fn revive(&self) {
        if self.is_lapsed() {
            self.renew();
        }
    }

    /// Waits until the lease has ended, by whatever cause, or has gone dormant.
    pub(crate) async fn live(self: &Arc<Self>, grace: Duration) -> Error {
        tokio::select! {
            biased;
            cause = self.ended() => cause,
            loss = self.scheduler.link.lost() => {
                self.outlive_lost_worker();
                self.end(Reason::WorkerLost, loss)
            }
            () = self.user.removed.cancelled() => self.end(Reason::Unauthenticated, self.user.removal()),
            limit = self.idled() => {
                self.end(Reason::LeaseExpired, format_args!("the lease had no command for {limit:?}, and expired"))
            }
            silence = self.abandoned(grace) => {
                let silence = format_duration(silence);
                self.end(Reason::LeaseExpired, format_args!("the lease was not renewed for {silence}, and expired"))
            }
            never = self.park_whenever_idle() => never,
        }
    }

    /// Returns once the lease has missed its renewal, and its client has also stayed away for the grace period.
    async fn abandoned(self: &Arc<Self>, grace: Duration) -> Duration {
        let time_to_live = self.limits.lease_ttl;
        loop {
            if clock::timeout(time_to_live, self.life.renewed.notified()).await.is_ok() {
                continue;
            }
            if grace.is_zero() || !self.lapse(grace).await {
                return time_to_live + grace;
            }
        }
    }

    /// Marks the lease as lapsed, parks it, and returns whether its client came back within `grace`.
    async fn lapse(self: &Arc<Self>, grace: Duration) -> bool {
        {
            let _handles = self.handles.lock();
            self.life.is_lapsed.store(self.ending().is_none(), SeqCst);
        }
        let lapsed_guard = LapsedGuard::of(self);
        tracing::debug!(user = self.user.name, lease = self.terms.number, "a lease has lapsed");
        let is_back = tokio::select! {
            biased;
            renewal = clock::timeout(grace, self.life.renewed.notified()) => renewal.is_ok(),
            never = self.put_away() => never,
            never = lapsed_guard.keep_half_free() => never,
        };
        if is_back {
            self.life.is_lapsed.store(false, SeqCst);
            self.life.is_unparkable.store(false, SeqCst);
            self.stream.lock().set_flow(Flow::WhileAttached);
        }
        is_back
    }

    /// Parks a lapsed lease, and makes it dormant. That takes an empty queue, so its commands get a little time to end.
    /// Any that remain wait for the client, with their tensors parked.
    async fn put_away(&self) -> ! {
        let since = SystemTime::now();
        self.stream.lock().set_flow(Flow::Always);
        drop(clock::timeout(self.limits.lease_ttl.min(TIME_TO_FINISH), self.drained()).await);
        self.stream.lock().set_flow(Flow::Paused);
        let mut pause = SHORTEST_RETRY;
        loop {
            let had_memory = self.residence.holdings.device_bytes() > 0;
            let outcome = self.residence.park(self.residence.close_gate().await, Purpose::LongStay).await;
            let is_unparkable = outcome.is_err_and(|cause| cause.reason() == Reason::QuotaExceeded);
            self.life.is_unparkable.store(is_unparkable, SeqCst);
            self.residence.waive_charges();
            self.hibernate(Occasion::Lapse(since));
            if had_memory {
                self.residence.trim();
            }
            tokio::time::sleep(pause).await;
            pause = LONGEST_RETRY.min(2 * pause);
        }
    }

    /// With `--park-idle`, parks the lease although nobody has asked for its memory, since other programs cannot ask.
    async fn park_whenever_idle(&self) -> ! {
        let Some(limit) = self.limits.park_idle else { std::future::pending().await };
        let residence = &self.residence;
        loop {
            tokio::time::sleep(LONGEST_IDLE_STEP.min(limit / 4)).await;
            let is_due = residence.unused_for() >= limit && residence.holdings.device_bytes() > 0;
            if is_due
                && residence.obstacle().is_none()
                && let Some(gate) = residence.try_close_gate()
            {
                drop(residence.park(gate, Purpose::ShortStay).await);
                self.handles.lock().evict_plans();
                residence.trim();
            }
        }
    }

    /// Returns once the lease has had no command for its idle limit. It counts its own sleeps and not the
    /// clock, so that a pause of the server does not count as idle time.
    async fn idled(&self) -> Duration {
        let Some(limit) = self.limits.lease_idle else { return std::future::pending().await };
        let step = LONGEST_IDLE_STEP.min(limit / 8);
        let mut quiet = Duration::ZERO;
        while quiet < limit {
            let latest_use = self.residence.latest_use();
            tokio::time::sleep(step).await;
            let was_used = self.backlog.commands() > 0 || self.residence.latest_use() != latest_use;
            quiet = if was_used { Duration::ZERO } else { quiet + step };
        }
        limit
    }

    /// Makes a parked lease dormant if its worker is lost. The caller must hold none of the lease's locks.
    pub(crate) fn outlive_lost_worker(&self) {
        if self.scheduler.link.loss().is_some() && self.residence.holdings.parked_bytes() > 0 {
            self.hibernate(Occasion::LostWorker);
        }
    }

    pub(crate) fn notice_lost_worker(&self) {
        if let Some(loss) = self.scheduler.link.loss() {
            self.end(Reason::WorkerLost, loss);
        }
    }

    /// Frees what the lease owns, and cancels its commands. If it has ended already, the earlier cause is returned.
    pub(crate) fn end(&self, reason: Reason, what_happened: impl Display) -> Error {
        let mut handles = self.handles.lock();
        self.ending().unwrap_or_else(|| {
            let cause = reason.error(format!(
                "{what_happened}; {} were lost. Start again with a new lease",
                handles.clear()
            ));
            self.life.place.lock().take();
            self.finish(cause.clone());
            cause
        })
    }

    /// The caller must hold the lock of the handles, and have cleared them.
    pub(super) fn finish(&self, cause: Error) {
        self.life.is_lapsed.store(false, SeqCst);
        self.life.worker_places.lock().clear();
        drop(self.life.ending.set(cause));
        self.cancel.cancel();
    }

    pub(crate) fn ending(&self) -> Option<Error> {
        self.life.ending.get().cloned()
    }

    pub async fn ended(&self) -> Error {
        self.life.ending.wait().await.clone()
    }
}

//! How a lease lives: it is renewed, lapses, comes back, and ends.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use humantime::format_duration;
use telegpu_graph::{Error, Reason};

use super::Lease;
use super::lapsed::LapsedGuard;
use crate::clock;
use crate::users::LapsedLease;

const LONGEST_IDLE_STEP: Duration = Duration::from_secs(1);

impl Lease {
    pub fn renew(&self) {
        if self.life.is_lapsed.swap(false, SeqCst) {
            tracing::debug!(user = self.user.name, lease = self.number, "a lapsed lease is back");
        }
        self.life.renewed.notify_one();
    }

    /// Renews the lease if it has lapsed. Any message from its client does this.
    pub(crate) fn revive(&self) {
        if self.is_lapsed() {
            self.renew();
        }
    }

    /// Waits until the lease has ended, by whatever cause.
    pub(crate) async fn live(self: &Arc<Self>) -> Error {
        tokio::select! {
            biased;
            cause = self.ended() => cause,
            loss = self.scheduler.link.lost() => self.end(Reason::WorkerLost, loss),
            () = self.user.removed.cancelled() => self.end(Reason::Unauthenticated, self.user.removal()),
            limit = self.idled() => {
                self.end(Reason::LeaseExpired, format_args!("the lease had no command for {limit:?}, and expired"))
            }
            silence = self.abandoned() => {
                let silence = format_duration(silence);
                self.end(Reason::LeaseExpired, format_args!("the lease was not renewed for {silence}, and expired"))
            }
        }
    }

    /// Returns once the lease has missed its renewal, and its client has also stayed away for the grace period.
    async fn abandoned(self: &Arc<Self>) -> Duration {
        let time_to_live = self.limits.lease_ttl;
        let grace = self.limits.lease_grace;
        loop {
            if clock::timeout(time_to_live, self.life.renewed.notified()).await.is_ok() {
                continue;
            }
            if grace.is_zero() || !self.lapse(grace).await {
                return time_to_live + grace;
            }
        }
    }

    /// Marks the lease as lapsed, and returns whether its client came back within `grace`. Its launches wait meanwhile.
    async fn lapse(self: &Arc<Self>, grace: Duration) -> bool {
        {
            let _handles = self.handles.lock();
            self.life.is_lapsed.store(self.ending().is_none(), SeqCst);
        }
        self.stream.lock().set_paused(true);
        let lapsed_guard = LapsedGuard::of(self);
        tracing::debug!(user = self.user.name, lease = self.number, "a lease has lapsed");
        let is_back = tokio::select! {
            biased;
            renewal = clock::timeout(grace, self.life.renewed.notified()) => renewal.is_ok(),
            never = lapsed_guard.keep_half_free() => never,
        };
        if is_back {
            self.life.is_lapsed.store(false, SeqCst);
            self.stream.lock().set_paused(false);
        }
        is_back
    }

    /// Returns once the lease has had no command for its idle limit. It counts its own sleeps and not the
    /// clock, so that a pause of the server does not count as idle time.
    async fn idled(&self) -> Duration {
        let Some(limit) = self.limits.lease_idle else { return std::future::pending().await };
        let step = LONGEST_IDLE_STEP.min(limit / 8);
        let mut quiet = Duration::ZERO;
        while quiet < limit {
            let latest_use = self.latest_use.load(Relaxed);
            tokio::time::sleep(step).await;
            let was_used = self.backlog.commands() > 0 || self.latest_use.load(Relaxed) != latest_use;
            quiet = if was_used { Duration::ZERO } else { quiet + step };
        }
        limit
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
            self.life.is_lapsed.store(false, SeqCst);
            self.life.places.lock().clear();
            drop(self.life.ending.set(cause.clone()));
            self.cancel.cancel();
            cause
        })
    }

    pub(crate) fn ending(&self) -> Option<Error> {
        self.life.ending.get().cloned()
    }

    pub async fn ended(&self) -> Error {
        self.life.ending.wait().await.clone()
    }
}

//! Lets a lease's commands end before a stop saves it. One that is cancelled costs its user the tensors that it writes.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::Lease;

/// However short the drain is, a queue does not count as stuck before this.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// Reads and uploads may only have been waiting behind the launches that a stop cancels, and get this long to end.
const TIME_FOR_COPIES: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy)]
pub(super) struct WorkTime {
    pub ends: Instant,
    /// A queue that keeps getting shorter may take this much longer.
    pub overtime: Duration,
}

impl Lease {
    pub(super) async fn finish_work(&self, time: WorkTime) {
        self.stream.lock().freeze();
        if self.works_off_its_queue(time).await {
            return;
        }
        tracing::warn!(
            user = self.user.name,
            lease = self.terms.number,
            "the stop cancels commands that did not end in time, which may cost the tensors that they write"
        );
        self.cancel_launches.cancel();
        if timeout(TIME_FOR_COPIES, self.quiet()).await.is_err() {
            self.cancel.cancel();
            self.drained().await;
        }
    }

    async fn works_off_its_queue(&self, time: WorkTime) -> bool {
        let drain_left = time.ends.saturating_duration_since(Instant::now());
        // A queue whose first run is as long as the server allows is not stuck.
        let patience = drain_left.max(self.limits.max_operation_time).max(LEAST_PATIENCE);
        let last_moment = time.ends + time.overtime;
        let queued = || self.stream.lock().running.len();
        loop {
            let queued_before = queued();
            if timeout(patience.min(last_moment.saturating_duration_since(Instant::now())), self.quiet())
                .await
                .is_ok()
            {
                return true;
            }
            let gets_on = queued() < queued_before || self.residence.waits_for_other_leases();
            if !gets_on || Instant::now() >= last_moment {
                return false;
            }
        }
    }

    async fn quiet(&self) {
        self.drained().await;
        while !self.handles.lock().memory.are_clear(true) {
            sleep(PAUSE).await;
        }
    }
}

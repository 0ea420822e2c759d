//! Lets a lease's commands end before a stop saves it. One that is cancelled costs its user the tensors that it writes.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::Lease;

/// After this time, the log says which lease holds up the stop.
const TIME_TO_NOTICE: Duration = Duration::from_secs(2);
/// Reads and uploads may only have been waiting behind the launches that a stop cancels, and get this long to end.
const TIME_FOR_COPIES: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(10);

impl Lease {
    /// Nothing is cancelled before `deadline`, since a long launch on a shared device cannot be told from one that never ends.
    pub(super) async fn finish_work(&self, deadline: Instant) {
        self.stream.lock().freeze();
        if self.is_quiet_by(deadline.min(Instant::now() + TIME_TO_NOTICE)).await {
            return;
        }
        let user = &self.user.name;
        let lease = self.terms.number;
        let time_left = deadline.saturating_duration_since(Instant::now());
        let cause =
            if self.residence.is_waiting() { ", which wait for memory or a larger quota" } else { "" };
        tracing::info!(
            user,
            lease,
            "the stop waits up to {time_left:.0?} more for a lease's commands{cause}"
        );
        if self.is_quiet_by(deadline).await {
            return;
        }
        tracing::warn!(
            user,
            lease,
            "the stop cancels commands that did not end in time, which may cost the tensors that they write"
        );
        self.cancel_launches.cancel();
        if !self.is_quiet_by(Instant::now() + TIME_FOR_COPIES).await {
            self.cancel.cancel();
            self.drained().await;
        }
    }

    async fn is_quiet_by(&self, deadline: Instant) -> bool {
        timeout_at(deadline, self.quiet()).await.is_ok()
    }

    async fn quiet(&self) {
        self.drained().await;
        while !self.handles.lock().memory.are_clear(true) {
            sleep(PAUSE).await;
        }
    }
}

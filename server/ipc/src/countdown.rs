//! Time limits for child processes, which stand still while the server is paused.
//!
//! The monotonic clock runs on while a container is frozen or a virtual machine migrates. A child that was
//! paused together with the front has had none of that time, and must not be killed for it.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, timeout};

const SHORTEST_STEP: Duration = Duration::from_millis(1);
const LONGEST_STEP: Duration = Duration::from_millis(500);
/// A limit is cut into at least this many steps, and a pause of any length uses up at most one.
const STEPS: u32 = 10;

/// Returns how long to sleep between two readings of the clock, under this limit.
pub fn step_for(limit: Duration) -> Duration {
    (limit / STEPS).clamp(SHORTEST_STEP, LONGEST_STEP)
}

/// What is left of a time limit. Only time in which this process runs uses it up.
pub struct Countdown {
    left: Duration,
    step: Duration,
}

impl Countdown {
    pub fn new(limit: Duration) -> Self {
        Self { left: limit, step: step_for(limit) }
    }

    /// Waits for `future`, or returns `None` once the time is used up.
    pub async fn run<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        let mut future = pin!(future);
        while !self.left.is_zero() {
            let step = self.step.min(self.left);
            let start = Instant::now();
            let outcome = timeout(step, &mut future).await;
            self.left -= start.elapsed().min(step);
            if let Ok(value) = outcome {
                return Some(value);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::future::pending;

    use super::*;

    const LIMIT: Duration = Duration::from_millis(100);

    #[tokio::test]
    async fn a_pause_that_is_longer_than_the_limit_does_not_use_it_up() {
        let child = async {
            // The runtime's only thread stands still here, as it does in a paused process.
            std::thread::sleep(2 * LIMIT);
            tokio::time::sleep(SHORTEST_STEP).await;
            std::thread::sleep(2 * LIMIT);
            tokio::time::sleep(SHORTEST_STEP).await;
        };
        assert_eq!(Countdown::new(LIMIT).run(child).await, Some(()));
    }

    #[tokio::test]
    async fn time_spent_waiting_uses_it_up() {
        let start = Instant::now();
        assert_eq!(Countdown::new(LIMIT).run(pending::<()>()).await, None);
        assert!(start.elapsed() >= LIMIT);
    }
}

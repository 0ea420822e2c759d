//! Keeps the runtime looking at its sockets while a quick reply is due. Waking a sleeping thread can
//! take longer than the server does.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::commands::Commands;

const USUAL_LIMIT: Duration = Duration::from_millis(1);

/// With few cores, a polling thread takes one from the work that it waits for.
pub fn default_limit() -> Duration {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if cores < 4 { Duration::ZERO } else { USUAL_LIMIT }
}

/// Polls while one call is due, for up to `limit`. `was_quick` carries over from one call to the next.
pub async fn during<T>(call: impl Future<Output = T>, limit: Duration, was_quick: &AtomicBool) -> T {
    let start = Instant::now();
    let polling = async {
        while was_quick.load(Relaxed) && start.elapsed() < limit {
            tokio::task::yield_now().await;
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        biased;
        outcome = call => outcome,
        never = polling => never,
    };
    was_quick.store(start.elapsed() < limit, Relaxed);
    outcome
}

/// The times at which some command is unanswered.
#[derive(Default)]
pub struct Waits {
    /// Odd during one. So its end shows even if the next has already begun.
    edges: AtomicU64,
    changed: Notify,
}

impl Waits {
    pub fn begin_or_end(&self) {
        self.edges.fetch_add(1, Relaxed);
        self.changed.notify_one();
    }

    async fn until(&self, is_so: impl Fn(u64) -> bool) -> u64 {
        loop {
            match self.edges.load(Relaxed) {
                edges if is_so(edges) => return edges,
                _ => self.changed.notified().await,
            }
        }
    }
}

/// After a wait that outlasted `limit` it sleeps through the next, so a far server or long work costs no processor time.
pub async fn run(commands: Arc<Commands>, limit: Duration) {
    let (waits, mut was_quick) = (&commands.waits, true);
    loop {
        let (wait, start) = (waits.until(|edges| edges % 2 == 1).await, Instant::now());
        while was_quick && start.elapsed() < limit && waits.edges.load(Relaxed) == wait {
            tokio::task::yield_now().await;
        }
        waits.until(|edges| edges != wait).await;
        was_quick = start.elapsed() < limit;
    }
}

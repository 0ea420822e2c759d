//! Keeps the runtime looking at its sockets while a quick reply is due. Waking a sleeping thread can
//! take longer than the server does.

use std::time::{Duration, Instant};

use crate::commands::Commands;

const USUAL_LIMIT: Duration = Duration::from_millis(1);

/// With few cores, a polling thread takes one from the work that it waits for.
pub fn default_limit() -> Duration {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    if cores < 4 { Duration::ZERO } else { USUAL_LIMIT }
}

/// Never returns. After a wait that outlasted `limit` it sleeps through the next, so a far server or
/// long work costs no processor time.
pub async fn run(commands: &Commands, limit: Duration) {
    if limit.is_zero() {
        return std::future::pending().await;
    }
    let (mut busy, mut was_quick) = (commands.busy(), true);
    while busy.wait_for(|&is_busy| is_busy).await.is_ok() {
        let start = Instant::now();
        // The mark of a change shows even if the next command has already followed the reply.
        while was_quick && start.elapsed() < limit && busy.has_changed().is_ok_and(|has| !has) {
            tokio::task::yield_now().await;
        }
        let _ = busy.changed().await;
        was_quick = start.elapsed() < limit;
    }
}

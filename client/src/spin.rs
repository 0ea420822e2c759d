//! Keeps the runtime looking at its sockets while a quick reply is due. Waking a sleeping thread can
//! take longer than the server does.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

const USUAL_LIMIT: Duration = Duration::from_millis(1);
/// A waiter lets the runtime's other tasks run this often first, so that a loop of quick calls cannot starve them.
const YIELDS_BEFORE_WATCHING: u32 = 2;
/// After that, it holds its thread for at most this long at a time.
const WATCH_SLICE: Duration = Duration::from_micros(30);

/// A wait that has lasted this long lets other threads have its core at each round.
const GIVE_WAY_AFTER: Duration = Duration::from_micros(50);

/// Each caller that is watching for a reply holds a clone, so the count of references says how many there are.
static WATCHERS: LazyLock<Arc<()>> = LazyLock::new(Arc::default);

thread_local! {
    static TIME_WATCHED: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// Returns how long waiters have held this thread with nothing to do, which the load tester must not take for work.
pub fn time_watched() -> Duration {
    TIME_WATCHED.get()
}

/// With few cores, a polling thread takes one from the work that it waits for.
pub fn default_limit() -> Duration {
    if cores() < 4 { Duration::ZERO } else { USUAL_LIMIT }
}

pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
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

/// The times at which some command of a lease is unanswered.
pub struct Waits {
    limit: Duration,
    /// It is odd during a wait. So the end of one shows even if the next has already begun.
    edges: AtomicU64,
    changed: Notify,
    /// After a wait that outlasted the limit, nothing polls during the next. So a far server or long work costs no
    /// processor time.
    was_quick: AtomicBool,
}

impl Waits {
    pub fn new(limit: Duration) -> Self {
        Self { limit, edges: 0.into(), changed: Notify::new(), was_quick: (!limit.is_zero()).into() }
    }

    pub fn begin_or_end(&self) {
        self.edges.fetch_add(1, Relaxed);
        self.changed.notify_one();
    }

    pub fn end_and_begin(&self) {
        self.edges.fetch_add(2, Relaxed);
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

    /// Polls during quick waits, and never returns.
    ///
    /// `start` is called whenever polling starts. What it gives is called at each round, and dropped before a sleep.
    pub async fn poll<Round: FnMut()>(&self, start: impl Fn() -> Round) {
        if self.limit.is_zero() {
            return std::future::pending().await;
        }
        loop {
            let mut wait = self.until(is_waiting).await;
            let mut since = Instant::now();
            if self.was_quick.load(Relaxed) {
                let mut round = start();
                while is_waiting(wait) && since.elapsed() < self.limit {
                    tokio::task::yield_now().await;
                    round();
                    give_way_if_long(since);
                    let edges = self.edges.load(Relaxed);
                    if std::mem::replace(&mut wait, edges) != edges {
                        since = Instant::now();
                    }
                }
            }
            if is_waiting(wait) {
                self.until(|edges| edges != wait).await;
                self.was_quick.store(since.elapsed() < self.limit, Relaxed);
            }
        }
    }

    /// Calls `look` until that says true or the limit has passed.
    ///
    /// This saves the hand-over from the task that polls to the one that waits, which may be on another thread.
    pub async fn watch(&self, look: impl Fn() -> bool) {
        if !self.was_quick.load(Relaxed) {
            return;
        }
        let watcher = WATCHERS.clone();
        let start = Instant::now();
        for round in 0.. {
            // Holding the thread would delay another waiter that runs on it, so only a sole waiter does that.
            let is_alone = Arc::strong_count(&watcher) == 2;
            if round >= YIELDS_BEFORE_WATCHING && !is_alone {
                return;
            }
            let slice = if round < YIELDS_BEFORE_WATCHING { Duration::ZERO } else { WATCH_SLICE };
            if watch_for(slice, &look) || start.elapsed() >= self.limit {
                return;
            }
            give_way_if_long(start);
            tokio::task::yield_now().await;
        }
    }
}

/// Calls `look` at least once, and says whether it said true within that time.
fn watch_for(slice: Duration, look: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    let mut watched = Duration::ZERO;
    let has_seen = loop {
        if look() {
            break true;
        }
        watched = start.elapsed();
        if watched >= slice {
            break false;
        }
        std::hint::spin_loop();
    };
    // A single look is part of an ordinary turn.
    TIME_WATCHED.set(TIME_WATCHED.get() + watched.min(slice));
    has_seen
}

/// With more threads than cores, polling must not keep the server or other callers from running.
fn give_way_if_long(since: Instant) {
    let now = Instant::now();
    if now - since > GIVE_WAY_AFTER {
        std::thread::yield_now();
        TIME_WATCHED.set(TIME_WATCHED.get() + now.elapsed());
    }
}

fn is_waiting(edges: u64) -> bool {
    edges % 2 == 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_time_without_news_counts_as_watched() {
        assert!(watch_for(WATCH_SLICE, || true));
        assert_eq!(time_watched(), Duration::ZERO);
        assert!(!watch_for(WATCH_SLICE, || false));
        assert_eq!(time_watched(), WATCH_SLICE);
    }
}

//! Runs work that grows with a request away from the connections' threads, a little at a time for each user.

use std::cell::Cell;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use telegpu_graph::{Error, Result};
use tokio::sync::{Notify, Semaphore};

/// Checking a graph takes some thirty times its message's size, so this bounds memory as well as threads.
const TURNS_PER_USER: usize = 2;

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

/// One user's turns on the background threads, which are given in the order of asking.
#[derive(Clone)]
pub struct Background(Arc<Semaphore>);

#[derive(Default)]
struct Wakeup(Notify);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}

/// Marks this thread as holding a background turn, until the mark is dropped.
struct TurnMark;

impl TurnMark {
    fn set() -> Self {
        HAS_TURN.set(true);
        Self
    }
}

impl Drop for TurnMark {
    fn drop(&mut self) {
        HAS_TURN.set(false);
    }
}

impl Default for Background {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(TURNS_PER_USER)))
    }
}

impl Background {
    /// Polls `work` on a background thread. It holds a turn while it computes, and none while it waits.
    ///
    /// Work that is already on a background thread keeps its turn. If it queued again, every waiting call
    /// would be decoded before any was finished.
    pub async fn run<T: Send + 'static>(self, work: impl Future<Output = T> + Send + 'static) -> Result<T> {
        let mut work = Box::pin(work);
        if HAS_TURN.get() {
            return Ok(work.await);
        }
        let wakeup = Arc::new(Wakeup::default());
        loop {
            let turn = self.0.clone().acquire_owned().await.map_err(Error::internal)?;
            let waker = Waker::from(wakeup.clone());
            let step = tokio::task::spawn_blocking(move || {
                let _turn = turn;
                let _mark = TurnMark::set();
                let progress = work.as_mut().poll(&mut Context::from_waker(&waker));
                (work, progress)
            });
            match step.await.map_err(Error::internal)? {
                (_, Poll::Ready(outcome)) => return Ok(outcome),
                (unfinished, Poll::Pending) => work = unfinished,
            }
            wakeup.0.notified().await;
        }
    }
}

/// Waits for a short piece of work without giving up the turn, if the caller has one. This is for callers that
/// hold much memory, which the turns must go on bounding.
pub async fn keeping_turn<T>(work: impl Future<Output = T>) -> T {
    if HAS_TURN.get() { tokio::runtime::Handle::current().block_on(work) } else { work.await }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::SeqCst;
    use std::time::Duration;

    use futures_util::future::{join_all, try_join_all};
    use tokio::sync::SetOnce;

    use super::*;

    #[tokio::test]
    async fn a_user_computes_on_few_threads_and_never_on_the_callers() {
        let background = Background::default();
        let running = Arc::new(AtomicUsize::new(0));
        let steps = (0..20).map(|_| {
            let running = running.clone();
            let inner = background.clone();
            background.clone().run(async move {
                let at_once = running.fetch_add(1, SeqCst) + 1;
                inner.run(async { std::thread::sleep(Duration::from_millis(2)) }).await.unwrap();
                running.fetch_sub(1, SeqCst);
                (at_once, std::thread::current().id())
            })
        });
        for (at_once, thread) in try_join_all(steps).await.unwrap() {
            assert!(at_once <= TURNS_PER_USER);
            assert_ne!(thread, std::thread::current().id());
        }
    }

    #[tokio::test]
    async fn work_may_keep_its_turn_while_it_waits() {
        let background = Background::default();
        let running = Arc::new(AtomicUsize::new(0));
        let steps = (0..10).map(|_| {
            let running = running.clone();
            background.clone().run(async move {
                let at_once = running.fetch_add(1, SeqCst) + 1;
                keeping_turn(tokio::time::sleep(Duration::from_millis(2))).await;
                running.fetch_sub(1, SeqCst);
                at_once
            })
        });
        let counts = try_join_all(steps).await.unwrap();
        assert!(counts.iter().all(|&at_once| at_once <= TURNS_PER_USER), "{counts:?}");
    }

    #[tokio::test]
    async fn work_that_waits_holds_no_turn() {
        let background = Background::default();
        let signal = Arc::new(SetOnce::new());
        let waiting = (0..2 * TURNS_PER_USER).map(|_| {
            let signal = signal.clone();
            background.clone().run(async move { *signal.wait().await })
        });
        let waiting = join_all(Vec::from_iter(waiting));
        let signalling = background.run(async move { signal.set(7).unwrap() });
        let (heard, _) = tokio::join!(waiting, signalling);
        assert_eq!(heard, vec![Ok(7); 2 * TURNS_PER_USER]);
    }
}

//! Runs one connection's tasks on whichever thread waits for it, since waking another costs more than a launch.
//!
//! While no call waits, a background thread runs them instead. That sends queued work and renews the lease.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use parking_lot::Mutex;
use pyo3::prelude::*;
use telegpu_client::Client;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use crate::error::{Failure, Result};

/// The background thread looks for queued work this often while calls come and go.
const POLL_INTERVAL: Duration = Duration::from_micros(500);
/// With nothing queued, the background thread stays away this long, since the next call runs the connection's tasks itself.
const IDLE: Duration = Duration::from_millis(50);
/// A waiting call lets Python handle its signals this often.
const TICK: Duration = Duration::from_millis(50);
/// Closing a lease that the program has left open may take this long.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

static FORKS: AtomicU64 = AtomicU64::new(0);
/// This is locked only while the GIL is held, so it is never locked during a fork.
static BACKGROUND_THREADS: Mutex<Vec<(Weak<Shared>, JoinHandle<()>)>> = Mutex::new(Vec::new());

pub struct Engine {
    shared: Arc<Shared>,
    forks: u64,
}

struct Shared {
    runtime: Runtime,
    background: OnceLock<Thread>,
    lease: OnceLock<Client>,
    callers: AtomicUsize,
    /// This counts each start and each end of a call's wait.
    transitions: AtomicU64,
    background_drives: AtomicBool,
    background_sleeps: AtomicBool,
    is_stopped: AtomicBool,
    handover: Notify,
    tick: Notify,
}

impl Engine {
    pub fn start() -> PyResult<Arc<Self>> {
        let shared = Arc::new(Shared {
            runtime: Builder::new_current_thread().enable_all().build()?,
            background: OnceLock::new(),
            lease: OnceLock::new(),
            callers: 0.into(),
            transitions: 0.into(),
            background_drives: false.into(),
            background_sleeps: false.into(),
            is_stopped: false.into(),
            handover: Notify::new(),
            tick: Notify::new(),
        });
        let for_thread = shared.clone();
        let background = thread::Builder::new()
            .name("telegpu-idle".to_owned())
            .spawn(move || for_thread.run_in_background())?;
        shared.background.get_or_init(|| background.thread().clone());
        let mut threads = BACKGROUND_THREADS.lock();
        threads.retain(|(_, background)| !background.is_finished());
        threads.push((Arc::downgrade(&shared), background));
        Ok(Arc::new(Self { shared, forks: FORKS.load(Relaxed) }))
    }

    /// Names the one lease whose queue the background thread watches, and which it closes at the end.
    pub fn watch_lease(&self, lease: &Client) {
        self.shared.lease.get_or_init(|| lease.clone());
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.shared.runtime.spawn(task);
    }

    pub fn lease(&self) -> Option<&Client> {
        self.shared.lease.get()
    }

    /// Waits without the GIL. An exception from a signal's handler ends the wait.
    pub fn wait<T: Send>(
        &self,
        py: Python,
        work: impl Future<Output = telegpu_client::Result<T>> + Send,
    ) -> Result<T> {
        let mut work = std::pin::pin!(work);
        loop {
            match py.detach(|| self.shared.drive(work.as_mut())) {
                Some(outcome) => return Ok(outcome?),
                None => py.check_signals()?,
            }
        }
    }

    fn is_inherited(&self) -> bool {
        self.forks != FORKS.load(Relaxed)
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shared.stop();
    }
}

impl Shared {
    /// Runs the tasks until the work ends, or gives `None` at the next tick.
    fn drive<T>(&self, mut work: impl Future<Output = T> + Unpin) -> Option<T> {
        // A call that need not wait runs no task, so it must not keep the background thread from running them.
        let at_once = {
            let _context = self.runtime.enter();
            (&mut work).now_or_never()
        };
        if at_once.is_some() {
            return at_once;
        }
        self.callers.fetch_add(1, SeqCst);
        self.transitions.fetch_add(1, SeqCst);
        if self.background_drives.load(SeqCst) {
            self.handover.notify_one();
        }
        let outcome = self.runtime.block_on(async {
            tokio::select! {
                biased;
                outcome = work => Some(outcome),
                () = self.tick.notified() => None,
            }
        });
        self.callers.fetch_sub(1, SeqCst);
        self.transitions.fetch_add(1, SeqCst);
        if self.background_sleeps.load(SeqCst) {
            self.wake_background();
        }
        outcome
    }

    fn run_in_background(&self) {
        let mut seen = 0;
        let mut latest_transition = Instant::now();
        let mut latest_tick = Instant::now();
        while !self.is_stopped.load(SeqCst) {
            let transitions = self.transitions.load(SeqCst);
            if std::mem::replace(&mut seen, transitions) != transitions {
                latest_transition = Instant::now();
                thread::park_timeout(POLL_INTERVAL);
            } else if self.callers.load(SeqCst) > 0 {
                self.unless_changed(transitions, &self.background_sleeps, || thread::park_timeout(TICK));
            } else if latest_transition.elapsed() < IDLE
                && self.lease.get().is_none_or(|lease| lease.queued() == 0)
            {
                thread::park_timeout(POLL_INTERVAL);
            } else {
                self.unless_changed(transitions, &self.background_drives, || {
                    self.runtime.block_on(self.handover.notified())
                });
            }
            // Ticks come from here, since setting a timer for each call would cost it a system call.
            if latest_tick.elapsed() >= TICK {
                latest_tick = Instant::now();
                self.tick.notify_waiters();
            }
        }
        if let Some(lease) = self.lease.get() {
            drop(
                self.runtime
                    .block_on(async { tokio::time::timeout(CLOSE_TIMEOUT, lease.clone().close()).await }),
            );
        }
    }

    /// A caller that comes or goes meanwhile either sees the flag, or keeps `rest` from starting.
    fn unless_changed(&self, transitions: u64, flag: &AtomicBool, rest: impl FnOnce()) {
        flag.store(true, SeqCst);
        if self.transitions.load(SeqCst) == transitions {
            rest();
        }
        flag.store(false, SeqCst);
    }

    fn wake_background(&self) {
        if let Some(thread) = self.background.get() {
            thread.unpark();
        }
    }

    fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.handover.notify_one();
        self.wake_background();
    }
}

/// Something that lives on an engine. A forked child may neither use nor drop it: its sockets and rings are the
/// parent's, and its locks may be held by threads that the child does not have.
pub struct ForkGuarded<T>(Option<(T, Arc<Engine>)>);

impl<T> ForkGuarded<T> {
    pub fn new(value: T, engine: &Arc<Engine>) -> Self {
        Self(Some((value, engine.clone())))
    }

    pub fn get(&self) -> Result<(&T, &Arc<Engine>)> {
        match &self.0 {
            Some((value, engine)) if !engine.is_inherited() => Ok((value, engine)),
            _ => Err(Failure::Forked),
        }
    }
}

impl<T> Drop for ForkGuarded<T> {
    fn drop(&mut self) {
        std::mem::forget(self.0.take_if(|(_, engine)| engine.is_inherited()));
    }
}

#[pyfunction]
pub fn after_fork() {
    FORKS.fetch_add(1, Relaxed);
    std::mem::forget(std::mem::take(&mut *BACKGROUND_THREADS.lock()));
}

/// Closes every lease, so that none holds a device's memory until it expires.
#[pyfunction]
pub fn shut_down(py: Python) {
    let threads = std::mem::take(&mut *BACKGROUND_THREADS.lock());
    py.detach(|| {
        for shared in threads.iter().filter_map(|(shared, _)| shared.upgrade()) {
            shared.stop();
        }
        let end = Instant::now() + CLOSE_TIMEOUT;
        while threads.iter().any(|(_, background)| !background.is_finished()) && Instant::now() < end {
            thread::sleep(POLL_INTERVAL);
        }
    });
}

//! Device memory that has been promised to requests which the worker does not know of yet.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

/// The two totals only grow, so that they also tell what was reserved at any time while a worker made its report.
#[derive(Default)]
pub(super) struct Reservations {
    granted: AtomicU64,
    released: AtomicU64,
    /// The worker has allocated this for tensors that are coming back, and that no lease counts as on the device yet.
    arriving: AtomicU64,
    /// This wakes those who wait, whenever a request that had to look for room has been sent.
    pub changed: Notify,
}

/// A moment from which reservations are counted.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Mark(u64);

/// Keeps others from counting on the same memory. It must live until its request has gone to the worker.
pub struct Reservation {
    all: Arc<Reservations>,
    bytes: u64,
    arriving: u64,
    wakes_waiters: bool,
    /// The same request's part of its user's quota, if they have one.
    in_quota: Option<Box<Reservation>>,
}

impl Reservations {
    pub fn mark(&self) -> Mark {
        Mark(self.released.load(SeqCst))
    }

    /// Returns the bytes that have been reserved at any time since the mark.
    pub fn since(&self, mark: Mark) -> u64 {
        self.granted.load(SeqCst).wrapping_sub(mark.0)
    }

    pub fn arriving(&self) -> u64 {
        self.arriving.load(SeqCst)
    }

    pub fn reserve(self: &Arc<Self>, bytes: u64) -> Reservation {
        self.granted.fetch_add(bytes, SeqCst);
        Reservation { all: self.clone(), bytes, arriving: 0, wakes_waiters: false, in_quota: None }
    }

    /// Reserves the bytes, if they fit into `supply` beside all that has been reserved since the mark.
    pub fn try_reserve(self: &Arc<Self>, bytes: u64, supply: u64, mark: Mark) -> Option<Reservation> {
        let grant = |granted: u64| {
            let others = granted.wrapping_sub(mark.0);
            (bytes <= supply.saturating_sub(others)).then(|| granted.wrapping_add(bytes))
        };
        self.granted.fetch_update(SeqCst, SeqCst, grant).ok()?;
        Some(Reservation { all: self.clone(), bytes, arriving: 0, wakes_waiters: true, in_quota: None })
    }
}

impl Reservation {
    pub(super) fn with_quota(mut self, in_quota: Option<Self>) -> Self {
        self.in_quota = in_quota.map(Box::new);
        self
    }

    /// Says that the worker has been asked for this part, which its reports therefore count from now on.
    pub(super) fn note_allocated(&mut self, bytes: u64) {
        let bytes = bytes.min(self.bytes);
        self.bytes -= bytes;
        self.arriving += bytes;
        self.all.arriving.fetch_add(bytes, SeqCst);
        self.all.released.fetch_add(bytes, SeqCst);
        self.all.changed.notify_waiters();
    }

    pub(super) fn note_arrived(&mut self) {
        self.all.arriving.fetch_sub(std::mem::take(&mut self.arriving), SeqCst);
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // This goes first, so that those who are woken find it free too.
        self.in_quota = None;
        if self.arriving > 0 {
            self.note_arrived();
        }
        self.all.released.fetch_add(self.bytes, SeqCst);
        if self.wakes_waiters {
            self.all.changed.notify_waiters();
        }
    }
}

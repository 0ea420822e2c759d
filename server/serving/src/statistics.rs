//! What a version of a model has done since the server started.

use std::time::{Duration, Instant, SystemTime};

use metrics::Histogram;
use parking_lot::Mutex;
use telegpu_runtime::scheduler::Finished;

use super::queue::Call;

pub struct Statistics {
    totals: Mutex<Totals>,
    request_seconds: Histogram,
    device_seconds: Histogram,
}

/// A model's counters. The times are sums over requests, and each request counts the time of its whole batch.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// How many requests succeeded.
    pub requests: u64,
    pub rows: u64,
    /// The tokens of the texts that were answered.
    pub tokens: u64,
    pub runs: u64,
    pub cache_misses: u64,
    pub failures: u64,
    pub time: Duration,
    pub queue_time: Duration,
    pub input_time: Duration,
    pub device_time: Duration,
    pub failure_time: Duration,
    pub latest: Option<SystemTime>,
}

impl Statistics {
    pub(super) fn new(model: &str, version: u64) -> Self {
        let labels =
            [("model", telegpu_runtime::logging::label_value(model)), ("version", version.to_string())];
        Self {
            totals: Mutex::default(),
            request_seconds: metrics::histogram!("telegpu_model_request_seconds", &labels),
            device_seconds: metrics::histogram!("telegpu_model_device_seconds", &labels),
        }
    }

    pub fn totals(&self) -> Totals {
        *self.totals.lock()
    }

    pub(super) fn note_run(&self, batch: &[Call], started: Instant, finished: &Finished) {
        let now = Instant::now();
        let mut totals = self.totals.lock();
        self.device_seconds.record(finished.device_time);
        totals.runs += 1;
        totals.cache_misses += u64::from(!finished.is_cache_hit);
        totals.latest = Some(SystemTime::now());
        for call in batch {
            self.request_seconds.record(now - call.arrived);
            totals.requests += 1;
            totals.rows += call.extent.rows;
            totals.time += now - call.arrived;
            totals.queue_time += started - call.arrived;
            totals.input_time += finished.launched - started;
            totals.device_time += finished.device_time;
        }
    }

    pub(super) fn note_tokens(&self, tokens: u64) {
        self.totals.lock().tokens += tokens;
    }

    pub(super) fn failure_unless_disarmed(&self, arrived: Instant) -> PendingFailure<'_> {
        PendingFailure { statistics: self, arrived }
    }
}

/// Counts a failure when it is dropped. A request whose deadline passes, or whose caller leaves, ends in no other way.
pub(super) struct PendingFailure<'a> {
    statistics: &'a Statistics,
    arrived: Instant,
}

impl PendingFailure<'_> {
    pub fn disarm(self) {
        std::mem::forget(self);
    }
}

impl Drop for PendingFailure<'_> {
    fn drop(&mut self) {
        let totals = &mut *self.statistics.totals.lock();
        totals.failures += 1;
        totals.failure_time += self.arrived.elapsed();
    }
}

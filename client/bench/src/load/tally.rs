//! Counts and latencies, in bounded memory.

use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use crate::units::micros;
use crate::values::LONGEST_TIME;

const BISECTIONS: u32 = 50;

pub struct Tally {
    pub succeeded: u64,
    pub errors: u64,
    pub shed: u64,
    pub flops: f64,
    pub bytes: f64,
    pub tokens: f64,
    nanoseconds: Histogram<u64>,
    longest: Duration,
}

/// The counts, rates and latencies that a tally comes to.
#[derive(Clone, Serialize)]
pub struct Figures {
    /// This counts all requests that succeeded, failed or were shed.
    pub requests: u64,
    pub succeeded: u64,
    pub errors: u64,
    pub shed: u64,
    /// This rate and the next three count only the requests that succeeded.
    pub requests_per_second: f64,
    pub tflop_per_second: Option<f64>,
    pub gb_per_second: Option<f64>,
    pub tokens_per_second: Option<f64>,
    pub latency_us: Option<Latency>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Latency {
    pub min: f64,
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

/// The requests that failed for one reason.
#[derive(Clone, Serialize)]
pub struct Cause {
    pub count: u64,
    pub first_message: String,
}

impl Tally {
    /// Makes a tally that keeps latencies to within 0.1%.
    pub fn fine() -> Self {
        Self::new(3)
    }

    /// Makes a tally that keeps latencies to within 1%, in a seventh of the memory of a fine one.
    pub fn coarse() -> Self {
        Self::new(2)
    }

    fn new(digits: u8) -> Self {
        let nanoseconds = Histogram::new_with_max(2 * LONGEST_TIME.as_nanos() as u64, digits)
            .expect("the bounds are valid");
        Self {
            succeeded: 0,
            errors: 0,
            shed: 0,
            flops: 0.0,
            bytes: 0.0,
            tokens: 0.0,
            nanoseconds,
            longest: Duration::ZERO,
        }
    }

    pub fn waited(&mut self, latency: Duration, count: u64) {
        self.nanoseconds.saturating_record_n(latency.as_nanos() as u64, count);
        self.longest = self.longest.max(latency);
    }

    pub fn add(&mut self, other: &Self) {
        self.succeeded += other.succeeded;
        self.errors += other.errors;
        self.shed += other.shed;
        self.flops += other.flops;
        self.bytes += other.bytes;
        self.tokens += other.tokens;
        self.nanoseconds.add(&other.nanoseconds).expect("all tallies have the same bounds");
        self.longest = self.longest.max(other.longest);
    }

    /// Gives a latency in microseconds. It is capped at the longest, since a bucket's upper edge may lie above anything
    /// seen.
    pub fn percentile(&self, percent: f64) -> f64 {
        micros(self.longest.min(Duration::from_nanos(self.nanoseconds.value_at_percentile(percent))))
    }

    /// Gives the percentile that a closed loop would have seen, had it gone on sending at its usual pace while a slow
    /// request held it up. Each such request stands for one more for each median latency that it lasted.
    pub fn percentile_with_stalls(&self, percent: f64) -> f64 {
        let pace = self.percentile(50.0).max(1e-3);
        let seen = self.nanoseconds.iter_recorded();
        let seen = Vec::from_iter(
            seen.map(|step| (step.value_iterated_to() as f64 / 1e3, step.count_at_value() as f64)),
        );
        let slower_than = |bound: f64| -> f64 {
            let slower = seen.iter().filter(|(latency, _)| *latency > bound);
            slower.map(|(latency, count)| count * ((latency - bound.max(pace)) / pace).ceil().max(1.0)).sum()
        };
        let allowed = slower_than(0.0) * (1.0 - percent / 100.0);
        let mut range = 0.0..micros(self.longest);
        for _ in 0..BISECTIONS {
            let middle = range.start.midpoint(range.end);
            range = if slower_than(middle) > allowed { middle..range.end } else { range.start..middle };
        }
        range.end.max(self.percentile(percent))
    }

    pub fn mean(&self) -> f64 {
        micros(self.longest).min(self.nanoseconds.mean().round() / 1e3)
    }

    pub fn latencies(&self) -> u64 {
        self.nanoseconds.len()
    }

    pub fn figures(&self, span: Duration) -> Figures {
        let per_second = |amount: f64| if span.is_zero() { 0.0 } else { amount / span.as_secs_f64() };
        let latency = || Latency {
            min: self.nanoseconds.min() as f64 / 1e3,
            mean: self.mean(),
            p50: self.percentile(50.0),
            p90: self.percentile(90.0),
            p99: self.percentile(99.0),
            p999: self.percentile(99.9),
            max: micros(self.longest),
        };
        Figures {
            requests: self.succeeded + self.errors + self.shed,
            succeeded: self.succeeded,
            errors: self.errors,
            shed: self.shed,
            requests_per_second: per_second(self.succeeded as f64),
            tflop_per_second: (self.flops > 0.0).then(|| per_second(self.flops) / 1e12),
            gb_per_second: (self.bytes > 0.0).then(|| per_second(self.bytes) / 1e9),
            tokens_per_second: (self.tokens > 0.0).then(|| per_second(self.tokens)),
            latency_us: (self.latencies() > 0).then(latency),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_stands_for_the_requests_that_it_kept_from_being_sent() {
        let mut tally = Tally::fine();
        tally.waited(Duration::from_millis(1), 3000);
        assert!((tally.percentile_with_stalls(99.0) - 1e3).abs() < 2.0);
        // Of the 5,000 requests that were then due, the slowest 50 would have waited over 1.95 s.
        tally.waited(Duration::from_secs(2), 1);
        assert!(tally.percentile(99.0) < 1002.0);
        assert!((tally.percentile_with_stalls(99.0) - 1.95e6).abs() < 5e3);
    }
}

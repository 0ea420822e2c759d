//! Whether the figures say more about the tester than about the server.

use serde::Serialize;

use crate::load::{ThreadUsage, Totals};
use crate::units::{self, micros};

const SATURATED: f64 = 0.85;
const OFTEN_PAUSED: f64 = 0.1;
/// Lateness matters from this share of the mean latency on, unless it is as small as a timer's.
const LATE_SHARE: f64 = 0.25;
const LATE_US: f64 = 500.0;

#[derive(Clone, Serialize)]
pub struct Tester {
    pub bottleneck: bool,
    /// The tester's busiest thread had work for this share of the time.
    pub busy: f64,
    /// The tester sent requests this late on average, through no fault of the server's.
    pub delay_us: f64,
    #[serde(skip)]
    pub note: Option<String>,
}

impl Tester {
    pub fn of(totals: &Totals, thread_usages: &[ThreadUsage]) -> Self {
        let most = |share: fn(&ThreadUsage) -> f64| thread_usages.iter().map(share).fold(0.0, f64::max);
        let delay_us = micros(totals.tester_delay) / totals.all.succeeded.max(1) as f64;
        let busy = most(|usage| usage.busy);
        let paused = most(|usage| usage.paused);
        let cause = if paused >= OFTEN_PAUSED {
            Some(format!(
                "a thread could not run for {} of the time; give it free cores",
                units::percent(paused)
            ))
        } else if busy >= SATURATED {
            Some(format!(
                "a thread was busy {} of the time; add --clients and --threads, or run several testers",
                units::percent(busy)
            ))
        } else if delay_us >= LATE_US.max(LATE_SHARE * totals.all.mean()) {
            Some(format!(
                "it sent requests {} late on average, which counts as latency; give it free cores",
                units::time(delay_us)
            ))
        } else {
            None
        };
        let note = cause.map(|cause| format!("the tester was the bottleneck: {cause}"));
        Self { bottleneck: note.is_some(), busy, delay_us, note }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn note(busy: f64, delay_us: u64, latency_us: u64) -> String {
        let mut totals = Totals::of(&[]);
        totals.all.succeeded = 1;
        totals.tester_delay = Duration::from_micros(delay_us);
        totals.all.waited(Duration::from_micros(latency_us), 1);
        Tester::of(&totals, &[ThreadUsage::default(), ThreadUsage { busy, paused: 0.0 }])
            .note
            .unwrap_or_default()
    }

    #[test]
    fn one_full_thread_or_lateness_that_shows_makes_a_bottleneck() {
        assert!(note(0.97, 0, 100).contains("busy 97%"));
        assert!(note(0.1, 2000, 3000).contains("2.00 ms late"));
        assert_eq!([note(0.5, 0, 100), note(0.1, 60, 100), note(0.1, 2000, 900_000)], ["", "", ""]);
    }
}

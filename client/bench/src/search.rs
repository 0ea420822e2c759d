//! The search for the highest rate within a bound on the p99 latency.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::load::LoadFlags;
use crate::run::Run;
use crate::script::Script;
use crate::stop::StopSignal;
use crate::target::Target;
use crate::units::micros;
use crate::values::{MAX_RATE, MIN_RATE};

const MAX_TRIES: usize = 16;
/// The search ends when the lowest rate that failed is within this factor of the highest that passed.
const PRECISION: f64 = 1.05;
/// A rate must give at least this many requests, or its p99 says little.
const FEWEST_REQUESTS: f64 = 10.0;
const FIRST_DEPTH: usize = 8;

#[derive(Serialize)]
pub struct Outcome {
    pub p99_bound_us: f64,
    pub highest_rate: Option<f64>,
    /// Each run has an entry. It is `None` for the closed loop with which the search begins.
    pub passed: Vec<Option<bool>>,
    #[serde(skip)]
    pub best_run: Option<usize>,
}

impl Outcome {
    pub fn of(bound: Duration, runs: &[Run]) -> Self {
        let passed = Vec::from_iter(runs.iter().map(|run| run.load.rate.map(|_| passes(run, bound))));
        // After a rate has passed, only higher ones are tried.
        let best_run = passed.iter().rposition(|&passed| passed == Some(true));
        let highest_rate = best_run.and_then(|best| runs[best].load.rate);
        Self { p99_bound_us: micros(bound), highest_rate, passed, best_run }
    }
}

/// A short run can stay within a loose bound while its queue grows, so it must also end on time.
fn passes(run: &Run, bound: Duration) -> bool {
    let on_time_s = PRECISION * run.load.duration_s + 2.0 * run.idle.request_us / 1e6;
    run.is_complete
        && run.elapsed_s <= on_time_s
        && run.figures.errors + run.figures.shed + run.unsent == 0
        && run.figures.latency_us.is_some_and(|latency| latency.p99 <= micros(bound))
}

pub async fn run(
    bound: Duration,
    flags: &LoadFlags,
    script: &Arc<Script>,
    target: &Target,
    stop: &StopSignal,
    runs: &mut Vec<Run>,
) -> Result<()> {
    let closed = LoadFlags { depth: flags.depth.or(Some(FIRST_DEPTH)), ..flags.clone() };
    let Some(first) = Run::measure("closed loop", &closed, script, target, stop).await? else {
        return Ok(());
    };
    let mut bracket =
        RateBracket::new(first.figures.requests_per_second, FEWEST_REQUESTS / first.load.duration_s);
    runs.push(first);
    while let Some(rate) = bracket.next_rate().filter(|_| stop.time().is_none() && runs.len() <= MAX_TRIES) {
        let open = LoadFlags { rate: Some(rate), ..flags.clone() };
        let Some(run) = Run::measure(&format!("rate={rate}"), &open, script, target, stop).await? else {
            break;
        };
        bracket.learn(rate, passes(&run, bound));
        runs.push(run);
    }
    Ok(())
}

struct RateBracket {
    /// A closed loop reached this rate, so the search starts near it.
    capacity: f64,
    lowest: f64,
    passed: Option<f64>,
    failed: Option<f64>,
}

impl RateBracket {
    fn new(capacity: f64, lowest: f64) -> Self {
        Self { capacity, lowest, passed: None, failed: None }
    }

    fn learn(&mut self, rate: f64, has_passed: bool) {
        if has_passed {
            self.passed = Some(rate);
        } else {
            self.failed = Some(rate);
        }
    }

    fn next_rate(&self) -> Option<f64> {
        let rate = match (self.passed, self.failed) {
            (None, None) => Some(0.8 * self.capacity),
            (Some(passed), None) => Some(1.5 * passed),
            (None, Some(failed)) => Some(failed / 3.0).filter(|&rate| rate >= self.lowest),
            (Some(passed), Some(failed)) => (failed > PRECISION * passed).then(|| (passed * failed).sqrt()),
        };
        let three_digits = format!("{:.2e}", rate?).parse().ok();
        three_digits.filter(|rate| (MIN_RATE..=MAX_RATE).contains(rate))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn highest_rate(capacity: f64, limit: f64) -> Option<f64> {
        let mut bracket = RateBracket::new(capacity, 2.0);
        for _ in 0..MAX_TRIES {
            let Some(rate) = bracket.next_rate() else { return bracket.passed };
            bracket.learn(rate, rate <= limit);
        }
        panic!("the search for {limit} does not end");
    }

    #[test]
    fn the_search_ends_just_below_the_limit_wherever_it_starts() {
        for limit in [31.0, 700.0, 9_999.0, 40_000.0] {
            let found = highest_rate(10_000.0, limit).unwrap();
            assert!(found <= limit && limit <= PRECISION * found, "{found} for {limit}");
        }
        assert_eq!((highest_rate(10_000.0, 1.0), highest_rate(0.0, 100.0)), (None, None));
    }
}

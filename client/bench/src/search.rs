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

const MAX_TRIALS: usize = 24;
/// Near the edge, each trial's rate differs from the last by this factor.
const FINEST_STEP: f64 = 1.04;
const FIRST_STEP: f64 = 1.4;
const WIDEST_STEP: f64 = 3.0;
/// The search ends once it has crossed the edge this often at its finest step.
const CROSSINGS: usize = 5;
/// A run is on time if it ends within this factor of its duration.
const ON_TIME: f64 = 1.05;
/// A rate must give at least this many requests, or its p99 says little.
const FEWEST_REQUESTS: f64 = 10.0;
const FIRST_DEPTH: usize = 8;

#[derive(Serialize)]
pub struct Outcome {
    pub p99_bound_us: f64,
    pub highest_rate: Option<f64>,
    /// Every trial up to the first rate passed, and every trial from the second on failed.
    pub interval: [Option<f64>; 2],
    /// Each run has an entry. It is `None` for the closed loop with which the search begins.
    pub passed: Vec<Option<bool>>,
    #[serde(skip)]
    pub best_run: Option<usize>,
}

impl Outcome {
    pub fn of(bound: Duration, runs: &[Run]) -> Self {
        let passed = Vec::from_iter(runs.iter().map(|run| run.load.rate.map(|_| passes(run, bound))));
        let trials = runs.iter().zip(&passed).filter_map(|(run, &passed)| run.load.rate.zip(passed));
        let (highest_rate, interval) = edge(&Vec::from_iter(trials));
        let is_best = |run: &usize| passed[*run] == Some(true) && runs[*run].load.rate == highest_rate;
        let best_run = (0..runs.len()).rfind(is_best);
        Self { p99_bound_us: micros(bound), highest_rate, interval, passed, best_run }
    }
}

/// Takes each trial's rate and whether it passed. Gives the passed rate that fewest trials contradict as the highest,
/// and the interval outside which none does.
fn edge(trials: &[(f64, bool)]) -> (Option<f64>, [Option<f64>; 2]) {
    let rates = |wanted| trials.iter().filter(move |(_, passed)| *passed == wanted).map(|(rate, _)| *rate);
    let contradictions =
        |edge: f64| trials.iter().filter(|(rate, passed)| (*rate <= edge) != *passed).count();
    let highest = rates(true)
        .min_by(|&one, &other| contradictions(one).cmp(&contradictions(other)).then(one.total_cmp(&other)));
    let low = rates(true).filter(|&passed| rates(false).all(|failed| failed > passed)).reduce(f64::max);
    let high = rates(false).filter(|&failed| rates(true).all(|passed| passed < failed)).reduce(f64::min);
    (highest, [low, high])
}

/// A short run can stay within a loose bound while its queue grows, so it must also end on time.
fn passes(run: &Run, bound: Duration) -> bool {
    let on_time_s = ON_TIME * run.load.duration_s + 2.0 * run.idle.request_us / 1e6;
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
    let mut stairs =
        Staircase::new(first.figures.requests_per_second, FEWEST_REQUESTS / first.load.duration_s);
    runs.push(first);
    while let Some(rate) = stairs.next_rate().filter(|_| stop.time().is_none()) {
        let open = LoadFlags { rate: Some(rate), ..flags.clone() };
        let Some(run) = Run::measure(&format!("rate={rate}"), &open, script, target, stop).await? else {
            break;
        };
        stairs.learn(passes(&run, bound));
        runs.push(run);
    }
    Ok(())
}

/// Goes up after a trial that passes, and down after one that fails. The step shrinks at each turn and grows on a long
/// way in one direction, so a trial that failed by chance is made good, which bisection would never do.
struct Staircase {
    rate: f64,
    lowest: f64,
    step: f64,
    results: Vec<bool>,
    crossings: usize,
}

impl Staircase {
    /// It starts a little below the rate that a closed loop has reached.
    fn new(capacity: f64, lowest: f64) -> Self {
        Self { rate: 0.8 * capacity, lowest, step: FIRST_STEP, results: Vec::new(), crossings: 0 }
    }

    fn learn(&mut self, has_passed: bool) {
        match self.results[..] {
            [.., latest] if latest != has_passed => {
                self.crossings += usize::from(self.step == FINEST_STEP);
                self.step = FINEST_STEP.max(self.step.sqrt());
            }
            [.., earlier, _] if earlier == has_passed => self.step = WIDEST_STEP.min(self.step.powi(2)),
            _ => {}
        }
        self.results.push(has_passed);
        self.rate = if has_passed { self.rate * self.step } else { self.rate / self.step };
    }

    fn next_rate(&self) -> Option<f64> {
        let is_too_low = self.rate < self.lowest && self.results.last() == Some(&false);
        if is_too_low || self.crossings >= CROSSINGS || self.results.len() >= MAX_TRIALS {
            return None;
        }
        let three_digits = format!("{:.2e}", self.rate).parse().ok();
        three_digits.filter(|rate| (MIN_RATE..=MAX_RATE).contains(rate))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    fn search(capacity: f64, mut passes: impl FnMut(f64) -> bool) -> (Option<f64>, [Option<f64>; 2]) {
        let mut stairs = Staircase::new(capacity, 2.0);
        let mut trials = Vec::new();
        while let Some(rate) = stairs.next_rate() {
            let has_passed = passes(rate);
            stairs.learn(has_passed);
            trials.push((rate, has_passed));
        }
        edge(&trials)
    }

    #[test]
    fn a_sharp_edge_is_found_wherever_the_search_starts() {
        for limit in [31.0, 700.0, 9_999.0, 40_000.0] {
            let (Some(found), [Some(low), Some(high)]) = search(10_000.0, |rate| rate <= limit) else {
                panic!()
            };
            assert!(
                found == low && low <= limit && limit < high && high <= 1.05 * low,
                "{low}..{high} for {limit}"
            );
        }
        assert_eq!((search(10_000.0, |_| false).0, search(0.0, |_| true).0), (None, None));
    }

    #[test]
    fn trials_that_go_either_way_near_the_edge_widen_the_interval_around_it() {
        let mut random = SmallRng::seed_from_u64(1);
        let searches = (0..200).map(|_| {
            search(3000.0, |rate| rate <= random.random_range(850.0..1150.0) && random.random_bool(0.95))
        });
        let is_right = |(found, [low, high]): &(Option<f64>, [Option<f64>; 2])| {
            found.is_some_and(|found| (850.0..1150.0).contains(&found))
                && low.is_none_or(|low| low <= 1000.0)
                && high.is_none_or(|high| high >= 1000.0)
        };
        let right = searches.filter(is_right).count();
        assert!(right >= 170, "{right}");
    }
}

//! How much one figure has changed, and how sure that is.

use std::fmt;

use serde::Serialize;

use super::stored::{StoredRun, StoredSecond};

/// A spread is this many standard errors, which holds the true change about 19 times in 20.
const STANDARD_ERRORS: f64 = 2.0;
/// A change is near the limit within this share of it, since one run shows too little of how runs differ.
const NEAR: f64 = 0.75;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    P50,
    P99,
    RequestsPerSecond,
    HighestRate,
}

/// A figure, with its standard error as a share of it.
#[derive(Clone, Copy)]
pub struct Estimate {
    value: f64,
    error: Option<f64>,
}

#[derive(Serialize)]
pub struct Change {
    pub run: String,
    pub figure: Figure,
    pub baseline: f64,
    pub now: f64,
    pub percent: f64,
    /// Noise alone may move `percent` by this much, either way. A run of one second does not show its noise.
    pub spread_percent: Option<f64>,
    #[serde(rename = "regression")]
    pub is_regression: bool,
}

impl Figure {
    pub fn name(self) -> &'static str {
        match self {
            Self::P50 => "p50",
            Self::P99 => "p99",
            Self::RequestsPerSecond => "requests/s",
            Self::HighestRate => "highest rate",
        }
    }

    pub fn is_latency(self) -> bool {
        matches!(self, Self::P50 | Self::P99)
    }

    fn of_second(self, second: &StoredSecond) -> Option<f64> {
        match self {
            Self::P50 => second.latency_us.as_ref().map(|latency| latency.p50),
            Self::P99 => second.latency_us.as_ref().map(|latency| latency.p99),
            Self::RequestsPerSecond | Self::HighestRate => Some(second.requests_per_second),
        }
    }

    /// Takes the median second, which a passing disturbance does not move. Whole runs can differ by more than their
    /// seconds suggest, so the larger of the two errors counts.
    pub(super) fn estimate<'a>(self, runs: impl IntoIterator<Item = &'a StoredRun>) -> Option<Estimate> {
        let values =
            |run: &StoredRun| Vec::from_iter(run.seconds.iter().filter_map(|second| self.of_second(second)));
        let runs = Vec::from_iter(runs.into_iter().map(values));
        let seconds = runs.concat();
        let medians = Vec::from_iter(runs.iter().filter_map(|run| median(run)));
        let value = median(&seconds)?;
        let error = [seconds, medians].iter().filter_map(|values| standard_error(values)).reduce(f64::max);
        Some(Estimate { value, error: error.filter(|_| value > 0.0).map(|error| error / value) })
    }
}

impl Estimate {
    pub fn of_search(rate: f64, [low, high]: [Option<f64>; 2]) -> Self {
        Self {
            value: rate,
            error: low.zip(high).map(|(low, high)| (high - low) / 2.0 / STANDARD_ERRORS / rate),
        }
    }
}

fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some(sorted.get(sorted.len() / 2)?.midpoint(sorted[(sorted.len() - 1) / 2]))
}

/// Estimates the error of the median from the typical distance to it, so that one wild value does not blind the gate.
fn standard_error(values: &[f64]) -> Option<f64> {
    // For normal noise, the deviation is 1.48 times that distance, and a median's error is 1.25 times a mean's.
    const SCALE: f64 = 1.48 * 1.25;
    let middle = median(values).filter(|_| values.len() > 1)?;
    let distance = median(&Vec::from_iter(values.iter().map(|value| (value - middle).abs())))?;
    Some(SCALE * distance / ((values.len() - 1) as f64).sqrt())
}

impl Change {
    pub(super) fn new(
        run: &str,
        figure: Figure,
        before: Estimate,
        now: Estimate,
        limit: Option<f64>,
    ) -> Self {
        let ratio = now.value / before.value.max(f64::MIN_POSITIVE.sqrt());
        let error = before.error.zip(now.error).map(|(one, other)| one.hypot(other));
        let mut change = Self {
            run: run.to_owned(),
            figure,
            baseline: before.value,
            now: now.value,
            percent: 100.0 * (ratio - 1.0),
            spread_percent: error.map(|error| 100.0 * STANDARD_ERRORS * error),
            is_regression: false,
        };
        // The tail differs between equal runs by far more than their seconds show, so it would raise false alarms.
        change.is_regression = figure != Figure::P99 && limit.is_some_and(|limit| change.worsening() > limit);
        change
    }

    fn worsening(&self) -> f64 {
        if self.figure.is_latency() { self.percent } else { -self.percent }
    }

    /// Says whether it is beyond the limit, or nothing if it is so near that noise may have decided.
    pub(super) fn clear_verdict(&self, limit: f64) -> Option<bool> {
        let margin = self.spread_percent.unwrap_or(0.0).max(NEAR * limit);
        let is_near = self.figure != Figure::P99 && (self.worsening() - limit).abs() < margin;
        (!is_near).then_some(self.is_regression)
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.run.is_empty() { String::new() } else { format!("at {}, ", self.run) };
        write!(
            f,
            "{place}{} is {:.1}% worse than the baseline's, above --max-regression",
            self.figure.name(),
            self.worsening()
        )
    }
}

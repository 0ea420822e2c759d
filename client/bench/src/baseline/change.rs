//! How much one figure has changed, and how sure that is.

use std::fmt;

use serde::Serialize;

use super::stored::{StoredFigures, StoredRun};

/// A spread is this many standard errors, which holds the true change about 19 times in 20.
const STANDARD_ERRORS: f64 = 2.0;
/// A change is near the limit within this share of it, since one run shows too little of how runs differ.
const NEAR: f64 = 0.75;
/// The p99 may always grow by this many percent, since it differs so much between equal runs.
const TAIL_LIMIT: f64 = 200.0;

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

    fn of(self, figures: &StoredFigures) -> Option<f64> {
        match self {
            Self::P50 => figures.latency_us.as_ref().map(|latency| latency.p50),
            Self::P99 => figures.latency_us.as_ref().map(|latency| latency.p99),
            Self::RequestsPerSecond | Self::HighestRate => Some(figures.requests_per_second),
        }
    }

    /// Takes the median run, which one disturbed run does not move. Runs can differ by more than their seconds
    /// suggest, so the larger of the two errors counts.
    pub(super) fn estimate<'a>(self, runs: impl IntoIterator<Item = &'a StoredRun>) -> Option<Estimate> {
        let runs = Vec::from_iter(runs);
        let of_runs = Vec::from_iter(runs.iter().filter_map(|run| self.of(&run.figures)));
        let seconds = runs.iter().flat_map(|run| &run.seconds);
        let of_seconds = Vec::from_iter(seconds.filter_map(|second| self.of(second)));
        let value = median(&of_runs)?;
        let error = [of_seconds, of_runs].iter().filter_map(|values| standard_error(values)).reduce(f64::max);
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
        let ratio = now.value / before.value;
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
        let limit = limit.map(|limit| if figure == Figure::P99 { limit.max(TAIL_LIMIT) } else { limit });
        change.is_regression = limit.is_some_and(|limit| change.worsening() > limit);
        change
    }

    fn worsening(&self) -> f64 {
        if self.figure.is_latency() { self.percent } else { -self.percent }
    }

    /// Says whether it is beyond the limit, or nothing if it is so near that noise may have decided.
    pub(super) fn clear_verdict(&self, limit: f64) -> Option<bool> {
        let margin = self.spread_percent.unwrap_or(0.0).max(NEAR * limit);
        let is_near = match self.figure {
            Figure::P99 => self.is_regression,
            _ => (self.worsening() - limit).abs() < margin,
        };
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

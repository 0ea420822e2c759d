//! What the tester says: the figures, and their four forms.

mod csv;
mod html;
mod output;
mod plot;
mod run;
mod summary;
mod tester;
mod text;
pub mod units;

use std::time::Duration;

use serde::Serialize;

pub use output::OutputFlags;
pub use run::Run;

use super::halt::Halt;
use super::search;
use super::thresholds::Thresholds;

pub fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}

#[derive(Serialize)]
pub struct Report {
    workload: &'static str,
    server: String,
    /// The only run, the best of a search, or else the last.
    #[serde(flatten)]
    headline: Run,
    /// Every run of a sweep or a search.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    runs: Vec<Run>,
    #[serde(skip_serializing_if = "Option::is_none")]
    search: Option<search::Outcome>,
    interrupted: bool,
    /// Why the exit status is 1.
    pub failures: Vec<String>,
}

impl Report {
    /// `None` without a run.
    pub fn new(
        workload: &'static str,
        server: &str,
        mut runs: Vec<Run>,
        search: Option<search::Outcome>,
        thresholds: &Thresholds,
        halt: &Halt,
    ) -> Option<Self> {
        let best = search.as_ref().and_then(|search| search.best_run);
        let headline = best.map_or(runs.last(), |best| runs.get(best))?.clone();
        let mut failures = Vec::from_iter(halt.failure().map(str::to_owned));
        for (position, run) in runs.iter().enumerate() {
            // A search overloads the server on purpose, so only its result has to meet the thresholds.
            let breaches = if search.is_none() || best == Some(position) {
                thresholds.breaches(run)
            } else {
                Vec::new()
            };
            let wrong = run.check.first_wrong.iter().map(|first| {
                format!("{} of {} checked answers were wrong: {first}", run.check.wrong, run.check.checked)
            });
            let place = if run.name.is_empty() { String::new() } else { format!("at {}, ", run.name) };
            failures.extend(wrong.chain(breaches).map(|failure| format!("{place}{failure}")));
        }
        if let Some(search) = search.as_ref().filter(|_| best.is_none() && halt.time().is_none()) {
            let bound = units::time(search.p99_bound_us);
            failures.push(format!(
                "no rate that was tried kept the p99 within {bound}; allow more with --find-rate"
            ));
        }
        runs.retain(|run| !run.name.is_empty());
        let (server, interrupted) = (server.to_owned(), halt.is_interrupt());
        Some(Self { workload, server, headline, runs, search, interrupted, failures })
    }

    fn every_run(&self) -> &[Run] {
        if self.runs.is_empty() { std::slice::from_ref(&self.headline) } else { &self.runs }
    }
}

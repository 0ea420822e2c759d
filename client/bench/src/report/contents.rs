//! What a report holds, whatever its format.

use serde::Serialize;

use crate::baseline::{Change, REPORT_VERSION};
use crate::run::Run;
use crate::stop::StopSignal;
use crate::thresholds::Thresholds;
use crate::{search, units};

#[derive(Serialize)]
pub struct Report {
    version: u32,
    pub(super) workload: &'static str,
    pub(super) server: String,
    /// The report leads with the only run, the best run of a search, or else the last run.
    #[serde(flatten)]
    pub(super) headline: Run,
    /// A sweep, a search or a repeated run lists all of its runs here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) runs: Vec<Run>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) search: Option<search::Outcome>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) changes: Vec<Change>,
    interrupted: bool,
    /// Any of these makes the exit status 1.
    pub failures: Vec<String>,
}

impl Report {
    /// Gives `None` if there was no run to report.
    pub fn new(
        workload: &'static str,
        server: &str,
        mut runs: Vec<Run>,
        search: Option<search::Outcome>,
        changes: Vec<Change>,
        thresholds: &Thresholds,
        stop: &StopSignal,
    ) -> Option<Self> {
        let best = search.as_ref().and_then(|search| search.best_run);
        let headline = best.map_or(runs.last(), |best| runs.get(best))?.clone();
        let mut failures = Vec::from_iter(stop.failure().map(str::to_owned));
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
            let place = match (run.name.as_str(), runs.len()) {
                ("", 1) => String::new(),
                ("", _) => format!("in run {}, ", position + 1),
                (name, _) => format!("at {name}, "),
            };
            failures.extend(wrong.chain(breaches).map(|failure| format!("{place}{failure}")));
        }
        if let Some(search) = search.as_ref().filter(|_| best.is_none() && stop.time().is_none()) {
            let bound = units::time(search.p99_bound_us);
            failures.push(format!(
                "no rate that was tried kept the p99 within {bound}; allow more with --find-rate"
            ));
        }
        failures.extend(changes.iter().filter(|change| change.is_regression).map(Change::to_string));
        if runs.len() == 1 && headline.name.is_empty() {
            runs.clear();
        }
        let server = server.to_owned();
        let interrupted = stop.is_interrupt();
        Some(Self {
            version: REPORT_VERSION,
            workload,
            server,
            headline,
            runs,
            search,
            changes,
            interrupted,
            failures,
        })
    }

    pub(super) fn every_run(&self) -> &[Run] {
        if self.runs.is_empty() { std::slice::from_ref(&self.headline) } else { &self.runs }
    }
}

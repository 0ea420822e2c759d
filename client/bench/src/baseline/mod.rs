//! Compares runs with those of an earlier report.

mod change;
mod stored;

use std::path::PathBuf;

use clap::Args;
use telegpu_files::UsageError;
use telegpu_graph::Quoted;

pub use change::Change;
pub use stored::REPORT_VERSION;

use crate::run::{Run, Settings};
use crate::{search, values};
use change::Figure;
use stored::{StoredReport, StoredRun};

#[derive(Args)]
#[command(next_help_heading = "Comparing")]
pub struct BaselineFlags {
    /// An earlier JSON report of the same command, to show the changes from
    #[arg(long, value_name = "REPORT.json")]
    pub baseline: Option<PathBuf>,
    /// Exit with 1 if a figure is worse than the baseline's by more than this, such as 10%
    #[arg(long, value_name = "SHARE", value_parser = values::percentage, requires = "baseline")]
    max_regression: Option<f64>,
}

pub struct Baseline {
    path: PathBuf,
    report: StoredReport,
    max_regression: Option<f64>,
}

impl BaselineFlags {
    pub fn read(&self) -> Result<Option<Baseline>, UsageError> {
        let Some(path) = self.baseline.clone() else { return Ok(None) };
        let report =
            StoredReport::read(&path).map_err(|why| UsageError(format!("{}: {why}", path.display())))?;
        Ok(Some(Baseline { path, report, max_regression: self.max_regression }))
    }
}

impl Baseline {
    /// Refuses to compare with another load, whose figures would differ for that reason.
    pub fn check_fits(
        &self,
        name: &str,
        label: &str,
        load: &Settings,
        p99_bound_us: Option<f64>,
    ) -> Result<(), UsageError> {
        let misfit =
            |why: String| UsageError(format!("{} {why}; run the command that made it", self.path.display()));
        if self.report.search.as_ref().map(|search| search.p99_bound_us) != p99_bound_us {
            return Err(misfit("was made with another --find-rate".to_owned()));
        }
        let earlier =
            if p99_bound_us.is_some() { self.report.runs.first() } else { self.runs_named(name).next() };
        let earlier = earlier.ok_or_else(|| misfit("was made with another --sweep".to_owned()))?;
        if earlier.label != label {
            return Err(misfit(format!("measured {}, and not {}", Quoted(&earlier.label), Quoted(label))));
        }
        match earlier.load.difference(load).filter(|_| p99_bound_us.is_none()) {
            Some(flag) => Err(misfit(format!("was made with another {flag}"))),
            None => Ok(()),
        }
    }

    fn runs_named(&self, name: &str) -> impl Iterator<Item = &StoredRun> {
        self.report.runs.iter().filter(move |run| run.name == name)
    }

    /// Compares all repeats of one run with all of the baseline's.
    pub fn changes_of(&self, name: &str, runs: &[Run]) -> Vec<Change> {
        let now = Vec::from_iter(runs.iter().filter(|run| run.name == name).map(StoredRun::of));
        let changes =
            [Figure::P50, Figure::P99, Figure::RequestsPerSecond].into_iter().filter_map(|figure| {
                let before = figure.estimate(self.runs_named(name))?;
                Some(Change::new(name, figure, before, figure.estimate(&now)?, self.max_regression))
            });
        changes.collect()
    }

    /// Says whether another run could well change the verdict.
    pub fn is_in_doubt(&self, name: &str, runs: &[Run]) -> bool {
        let Some(limit) = self.max_regression else { return false };
        let changes = self.changes_of(name, runs);
        let verdicts = Vec::from_iter(changes.iter().map(|change| change.clear_verdict(limit)));
        verdicts.contains(&None) && !verdicts.contains(&Some(true))
    }

    pub fn change_of_search(&self, search: &search::Outcome) -> Option<Change> {
        let earlier = self.report.search.as_ref()?;
        let before = change::Estimate::of_search(earlier.highest_rate?, earlier.interval);
        let now = change::Estimate::of_search(search.highest_rate?, search.interval);
        Some(Change::new("", Figure::HighestRate, before, now, self.max_regression))
    }
}

//! Compares runs with those of an earlier report.

mod change;
mod stored;

use std::path::PathBuf;

use clap::Args;
use telegpu_files::UsageError;
use telegpu_graph::{Quoted, printable};

pub use change::Change;
pub use stored::REPORT_VERSION;

use crate::run::{Run, Settings};
use crate::script::Script;
use crate::{search, values};
use change::Figure;
use stored::{StoredReport, StoredRun};

/// One run may have been disturbed, so even a clear regression is measured this often.
const RUNS_TO_FAIL: usize = 3;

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
    fn misfit(&self, why: &str) -> UsageError {
        UsageError(format!("{} {why}; run the command that made it", self.path.display()))
    }

    /// Gives the run with which the one of this name is to be compared. Of a search, that is its last trial.
    fn counterpart(&self, name: &str, p99_bound_us: Option<f64>) -> Result<&StoredRun, UsageError> {
        if self.report.search.as_ref().map(|search| search.p99_bound_us) != p99_bound_us {
            return Err(self.misfit("was made with another --find-rate"));
        }
        let earlier =
            if p99_bound_us.is_some() { self.report.runs.last() } else { self.runs_named(name).next() };
        earlier.ok_or_else(|| self.misfit("was made with another --sweep"))
    }

    pub fn check_has(&self, name: &str, p99_bound_us: Option<f64>) -> Result<(), UsageError> {
        self.counterpart(name, p99_bound_us).map(drop)
    }

    /// Refuses to compare with another load, whose figures would differ for that reason.
    pub fn check_fits(
        &self,
        name: &str,
        script: &Script,
        load: &Settings,
        p99_bound_us: Option<f64>,
    ) -> Result<(), UsageError> {
        let earlier = self.counterpart(name, p99_bound_us)?;
        let why = if !earlier.replayed.is_empty() && earlier.replayed != script.replayed() {
            "replayed other requests".to_owned()
        } else if earlier.replayed.is_empty() && earlier.label != script.label {
            format!("measured {}, and not {}", Quoted(&earlier.label), Quoted(&script.label))
        } else if let Some(flag) = earlier.load.difference(load, p99_bound_us.is_some()) {
            format!("was made with another {flag}")
        } else {
            return Ok(());
        };
        Err(self.misfit(&why))
    }

    /// Says so if the baseline ran on another device or by another transport, which a user may or may not intend.
    pub fn remark_on(&self, run: &Run) -> Option<String> {
        let earlier = &self.report.runs.first()?.devices;
        let places = || Vec::from_iter(earlier.iter().map(|place| printable(place))).join(", ");
        (*earlier != run.devices).then(|| format!("the baseline ran elsewhere: on {}", places()))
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
        if verdicts.contains(&Some(true)) {
            return runs.iter().filter(|run| run.name == name).count() < RUNS_TO_FAIL;
        }
        verdicts.contains(&None)
    }

    pub fn change_of_search(&self, search: &search::Outcome) -> Option<Change> {
        let earlier = self.report.search.as_ref()?;
        let before = change::Estimate::of_search(earlier.highest_rate?, earlier.interval);
        let now = change::Estimate::of_search(search.highest_rate?, search.interval);
        Some(Change::new("", Figure::HighestRate, before, now, self.max_regression))
    }
}

//! What a comparison reads of a JSON report. Later releases must go on reading these keys.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::lines;
use crate::load::Figures;
use crate::run::{Run, Settings};

/// The first release wrote this version, without saying so.
pub const REPORT_VERSION: u32 = 1;

#[derive(Deserialize)]
pub struct StoredReport {
    #[serde(default)]
    pub runs: Vec<StoredRun>,
    pub search: Option<StoredSearch>,
    failures: Vec<String>,
}

#[derive(Deserialize)]
pub struct StoredSearch {
    pub p99_bound_us: f64,
    pub highest_rate: Option<f64>,
    #[serde(default)]
    pub interval: [Option<f64>; 2],
}

#[derive(Deserialize)]
pub struct StoredRun {
    pub name: String,
    pub label: String,
    #[serde(default)]
    pub replayed: BTreeMap<String, u64>,
    pub devices: BTreeSet<String>,
    pub load: StoredLoad,
    complete: bool,
    errors: u64,
    #[serde(flatten)]
    pub figures: StoredFigures,
    pub seconds: Vec<StoredFigures>,
}

#[derive(Deserialize)]
pub struct StoredLoad {
    pace: String,
    rate: Option<f64>,
    clients: usize,
    depth: usize,
    connections: usize,
    independent: bool,
}

#[derive(Deserialize)]
pub struct StoredFigures {
    pub requests_per_second: f64,
    pub latency_us: Option<StoredLatency>,
}

#[derive(Deserialize)]
pub struct StoredLatency {
    pub p50: f64,
    pub p99: f64,
}

impl StoredReport {
    pub fn read(path: &Path) -> Result<Self, String> {
        let not_a_report = |error: serde_json::Error| {
            format!("it is no JSON report of `telegpu bench` ({error}); make one with -o REPORT.json")
        };
        let json: serde_json::Value = serde_json::from_str(&lines::text_of(path)?).map_err(not_a_report)?;
        if let Some(version) =
            json.get("version").filter(|version| version.as_f64() != Some(REPORT_VERSION.into()))
        {
            return Err(format!(
                "it has version {version}, and this release reads {REPORT_VERSION}; upgrade telegpu"
            ));
        }
        let mut report = Self::deserialize(&json).map_err(not_a_report)?;
        if report.runs.is_empty() {
            report.runs.push(StoredRun::deserialize(&json).map_err(not_a_report)?);
        }
        let has_figures = match &report.search {
            Some(search) => search.highest_rate.is_some(),
            None => report.runs.iter().all(|run| run.figures.requests_per_second > 0.0),
        };
        // A report that only missed a bound on speed may well be the new normal.
        let has_failed = !report.failures.is_empty() && report.runs.iter().any(|run| run.errors > 0);
        let flaw = if report.runs.iter().any(|run| !run.complete) {
            "it was stopped early"
        } else if !has_figures {
            "it has a run with no figures"
        } else if has_failed {
            "its requests failed"
        } else {
            return Ok(report);
        };
        Err(format!("{flaw}; make another baseline"))
    }
}

impl StoredRun {
    pub fn of(run: &Run) -> Self {
        let Settings { pace, rate, clients, depth, connections, independent, .. } = run.load;
        Self {
            name: run.name.clone(),
            label: run.label.clone(),
            replayed: run.replayed.clone(),
            devices: run.devices.clone(),
            load: StoredLoad { pace: pace.to_owned(), rate, clients, depth, connections, independent },
            complete: run.is_complete,
            errors: run.figures.errors,
            figures: StoredFigures::of(&run.figures),
            seconds: run.seconds.iter().map(|second| StoredFigures::of(&second.figures)).collect(),
        }
    }
}

impl StoredFigures {
    fn of(figures: &Figures) -> Self {
        let latency_us =
            figures.latency_us.map(|latency| StoredLatency { p50: latency.p50, p99: latency.p99 });
        Self { requests_per_second: figures.requests_per_second, latency_us }
    }
}

impl StoredLoad {
    /// Names a flag that differs, if one does.
    pub fn difference(&self, other: &Settings, is_search: bool) -> Option<&'static str> {
        let flags = [
            ("--rate", is_search || self.rate == other.rate),
            ("--arrivals", self.pace == other.pace),
            ("--clients", self.clients == other.clients),
            ("--depth", self.depth == other.depth),
            ("--connections", self.connections == other.connections),
            ("--independent", self.independent == other.independent),
        ];
        flags.into_iter().find(|(_, is_same)| !is_same).map(|(flag, _)| flag)
    }
}

//! What a comparison reads of a JSON report. Later releases must go on reading these keys.

use std::path::Path;

use serde::Deserialize;

use crate::lines;
use crate::run::{Run, Settings};

/// The first release wrote this version, without saying so.
pub const REPORT_VERSION: u32 = 1;

#[derive(Deserialize)]
pub struct StoredReport {
    #[serde(default)]
    pub runs: Vec<StoredRun>,
    pub search: Option<StoredSearch>,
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
    pub load: StoredLoad,
    pub seconds: Vec<StoredSecond>,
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
pub struct StoredSecond {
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
        if let Some(version) = json.get("version").filter(|&version| version != REPORT_VERSION) {
            return Err(format!(
                "it has version {version}, and this release reads {REPORT_VERSION}; upgrade telegpu"
            ));
        }
        let mut report = Self::deserialize(&json).map_err(not_a_report)?;
        if report.runs.is_empty() {
            report.runs.push(StoredRun::deserialize(&json).map_err(not_a_report)?);
        }
        let has_answers = |run: &StoredRun| run.seconds.iter().any(|second| second.requests_per_second > 0.0);
        let has_figures = match &report.search {
            Some(search) => search.highest_rate.is_some(),
            None => report.runs.iter().all(has_answers),
        };
        if has_figures {
            Ok(report)
        } else {
            Err("it has a run with no figures; make another baseline".to_owned())
        }
    }
}

impl StoredRun {
    pub fn of(run: &Run) -> Self {
        let seconds = run.seconds.iter().map(|second| StoredSecond {
            requests_per_second: second.figures.requests_per_second,
            latency_us: second
                .figures
                .latency_us
                .map(|latency| StoredLatency { p50: latency.p50, p99: latency.p99 }),
        });
        let Settings { pace, rate, clients, depth, connections, independent, .. } = run.load;
        let load = StoredLoad { pace: pace.to_owned(), rate, clients, depth, connections, independent };
        Self { name: run.name.clone(), label: run.label.clone(), load, seconds: seconds.collect() }
    }
}

impl StoredLoad {
    /// Names a flag that differs, if one does.
    pub fn difference(&self, other: &Settings) -> Option<&'static str> {
        let flags = [
            ("--rate", self.rate == other.rate),
            ("--arrivals", self.pace == other.pace),
            ("--clients", self.clients == other.clients),
            ("--depth", self.depth == other.depth),
            ("--connections", self.connections == other.connections),
            ("--independent", self.independent == other.independent),
        ];
        flags.into_iter().find(|(_, is_same)| !is_same).map(|(flag, _)| flag)
    }
}

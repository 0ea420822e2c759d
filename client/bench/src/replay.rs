//! A replay file, which has the settings of one request on each line, as a JSON object.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use telegpu_files::{UsageError, split_name};
use telegpu_graph::{Quoted, file_inside};

use crate::lines;
use crate::values::LONGEST_TIME;
use crate::workloads::{self, AnyWorkload, Workload};

/// The number of different requests is limited, since each is prepared for every client.
const MAX_CASES: usize = 1024;
/// Weights are turned into a round of about this many requests, in which each kind has at least one.
const WEIGHTED_ROUND: f64 = 10_000.0;

type Settings = BTreeMap<String, String>;

pub struct Replay {
    pub path: PathBuf,
    /// Each different request comes with the line on which it first stands.
    pub cases: Vec<(usize, Settings)>,
    pub order: Vec<usize>,
    pub times: Vec<f64>,
}

impl Replay {
    pub fn read(path: &Path) -> Result<Self, UsageError> {
        let mut replay = Self { path: path.into(), cases: Vec::new(), order: Vec::new(), times: Vec::new() };
        let mut known = HashMap::new();
        let mut weights = Vec::new();
        lines::read(path, "request", |number, line| {
            let mut settings = parse(line)?;
            replay.push_time(settings.remove("at").as_deref())?;
            weights.push(settings.remove("weight").map(|text| weight(&text)).transpose()?);
            replay.order.push(*known.entry(settings).or_insert_with_key(|settings| {
                replay.cases.push((number, settings.clone()));
                replay.cases.len() - 1
            }));
            if replay.cases.len() > MAX_CASES {
                return Err(format!("a file may hold {MAX_CASES} different requests; use fewer sizes"));
            }
            Ok(())
        })?;
        if weights.iter().any(Option::is_some) {
            if replay.has_times() {
                return Err(UsageError(format!(
                    "{}: it has both \"at\" and \"weight\"; keep one",
                    path.display()
                )));
            }
            let mut of_cases = vec![0.0; replay.cases.len()];
            for (&case, weight) in replay.order.iter().zip(weights) {
                of_cases[case] += weight.unwrap_or(1.0);
            }
            replay.order = interleaved(&of_cases);
        }
        // A log's times may count from anywhere, and its lines are often in the order of their answers.
        if replay.has_times() {
            let mut requests = Vec::from_iter(replay.times.drain(..).zip(replay.order.drain(..)));
            requests.sort_by(|(one, _), (other, _)| one.total_cmp(other));
            (replay.times, replay.order) =
                requests.iter().map(|&(at, case)| (at - requests[0].0, case)).unzip();
        }
        if let Some(span) = replay.times.last().filter(|&&span| span > LONGEST_TIME.as_secs_f64()) {
            let path = path.display();
            return Err(UsageError(format!(
                "{path}: it spans {span:e} s, over a week; give \"at\" in seconds"
            )));
        }
        Ok(replay)
    }

    pub fn has_times(&self) -> bool {
        !self.times.is_empty()
    }

    /// Gives the files that the lines name. Their content is sent to the server, so they must lie in the replay's
    /// folder.
    pub fn sources<W: Workload>(&self, workload: &W) -> Result<Vec<String>> {
        let folder = self.path.with_file_name("");
        let of_command = workload.sources();
        let mut sources = Vec::new();
        for (line, settings) in &self.cases {
            let place = || format!("{}: line {line}", self.path.display());
            let named = self.vary(workload, settings).with_context(place)?.files();
            for source in named.into_iter().filter(|source| !of_command.contains(source)) {
                let (path, _) = split_name(&source);
                // A file that is missing is reported when it is read.
                let found = std::path::absolute(path).and_then(|path| file_inside(&folder, path));
                ensure!(
                    !matches!(found, Ok(None)),
                    UsageError(format!(
                        "{}: {} is not a file inside the replay's folder; copy it there, without a link",
                        place(),
                        Quoted(path)
                    ))
                );
                sources.push(source);
            }
        }
        Ok(sources)
    }

    fn push_time(&mut self, text: Option<&str>) -> Result<(), String> {
        if !self.order.is_empty() && self.has_times() != text.is_some() {
            return Err("some lines have \"at\" and some do not; give it on all, or on none".to_owned());
        }
        if let Some(text) = text {
            let time = text.parse().ok().filter(|time: &f64| time.is_finite());
            self.times
                .push(time.ok_or_else(|| format!("\"at\" is {}; write a number of seconds", Quoted(text)))?);
        }
        Ok(())
    }

    /// Gives the workload with one line's settings applied.
    pub fn vary(&self, workload: &impl Workload, settings: &Settings) -> Result<Box<dyn AnyWorkload>> {
        workloads::vary(workload, settings, &self.path.with_file_name(""))
    }

    pub fn names_workloads(&self) -> bool {
        self.cases
            .iter()
            .any(|(_, settings)| settings.contains_key("workload") || settings.contains_key("model"))
    }
}

fn weight(text: &str) -> Result<f64, String> {
    let weight = text.parse().ok().filter(|weight: &f64| *weight > 0.0 && *weight < 1e15);
    weight.ok_or_else(|| {
        format!(
            "\"weight\" is {}; write a number above 0 and below 1e15, or leave the line out",
            Quoted(text)
        )
    })
}

/// Spreads each case evenly over a round, so that even a short run has the mix.
fn interleaved(weights: &[f64]) -> Vec<usize> {
    let total: f64 = weights.iter().sum();
    let mut round = Vec::new();
    for (case, weight) in weights.iter().enumerate() {
        let count = (WEIGHTED_ROUND * weight / total).round().max(1.0);
        // Cases of equal weight are staggered, or they would all come at once.
        let offset = (case as f64 + 0.5) / weights.len() as f64;
        round.extend((0..count as u32).map(|index| ((f64::from(index) + offset) / count, case)));
    }
    round.sort_by(|(one, _), (other, _)| one.total_cmp(other));
    round.into_iter().map(|(_, case)| case).collect()
}

fn parse(line: &str) -> Result<Settings, String> {
    let object: Map<_, _> = serde_json::from_str(line).map_err(|error| {
        format!("it is not a JSON object (column {}); write a whole one on each line", error.column())
    })?;
    let mut settings = Settings::new();
    flatten("", object, &mut settings)?;
    Ok(settings)
}

/// `{"dim": {"n": 4}}` sets `dim.n`. A null, as tables have for an empty cell, sets nothing.
fn flatten(prefix: &str, object: Map<String, Value>, settings: &mut Settings) -> Result<(), String> {
    for (key, value) in object {
        let name = format!("{prefix}{key}");
        match value {
            Value::Null => {}
            Value::Object(inner) => flatten(&format!("{name}."), inner, settings)?,
            Value::Array(_) => {
                return Err(format!("{} is a list; write it as its flag takes it", Quoted(&name)));
            }
            Value::String(text) => drop(settings.insert(name, text.trim().to_owned())),
            // pandas writes the whole numbers of a column with gaps as 4.0.
            other => drop(settings.insert(name, other.to_string().trim_end_matches(".0").to_owned())),
        }
    }
    Ok(())
}

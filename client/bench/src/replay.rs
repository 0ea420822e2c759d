//! A replay file, which has the settings of one request on each line, as a JSON object.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use telegpu_files::{UsageError, split_name};
use telegpu_graph::{Quoted, file_inside};

use crate::lines;
use crate::values::LONGEST_TIME;
use crate::workloads::Workload;

/// The number of different requests is limited, since each is prepared for every client.
const MAX_CASES: usize = 1024;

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
        lines::read(path, "request", |number, line| {
            let mut settings = parse(line)?;
            replay.push_time(settings.remove("at").as_deref())?;
            replay.order.push(*known.entry(settings).or_insert_with_key(|settings| {
                replay.cases.push((number, settings.clone()));
                replay.cases.len() - 1
            }));
            if replay.cases.len() > MAX_CASES {
                return Err(format!("a file may hold {MAX_CASES} different requests; use fewer sizes"));
            }
            Ok(())
        })?;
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
            let named = self.vary(workload, settings).with_context(place)?.sources();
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
    pub fn vary<W: Workload>(&self, workload: &W, settings: &Settings) -> Result<W> {
        let mut workload = workload.clone();
        let folder = self.path.with_file_name("");
        for (name, value) in settings {
            workload.apply(name, value, &folder, &["at"])?;
        }
        Ok(workload)
    }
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

//! The runs that the flags ask for, each checked before the first begins.

use std::path::Path;
use std::str::FromStr;

use clap::ValueEnum;
use telegpu_files::UsageError;
use telegpu_graph::Quoted;

use crate::load::{Arrivals, LoadFlags};
use crate::replay::Replay;
use crate::target::Target;
use crate::values;
use crate::workloads::{Workload, wrong_value};

const MAX_RUNS: usize = 1000;
const LOAD_SETTINGS: &[&str] =
    &["clients", "depth", "rate", "arrivals", "connections", "threads", "independent"];

#[derive(Clone)]
pub struct Sweep {
    name: String,
    values: Vec<String>,
}

impl FromStr for Sweep {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, values) =
            text.split_once('=').ok_or("write a name and its values, such as clients=1,2,4")?;
        let values = values.split(',').map(|value| value.trim().to_owned()).collect();
        Ok(Self { name: name.trim().to_owned(), values })
    }
}

#[derive(Clone)]
pub struct Step<W> {
    /// The name lists the swept values, such as `clients=2 depth=8`.
    pub name: String,
    pub workload: W,
    pub load: LoadFlags,
}

impl<W: Workload> Step<W> {
    /// Refuses settings that contradict each other, so that a sweep does not fail halfway.
    pub fn check(
        &self,
        target: &Target,
        replay: Option<&Replay>,
        searches_rate: bool,
    ) -> Result<(), UsageError> {
        self.load.topology(target)?;
        let has_rate = self.load.rate.is_some() || searches_rate;
        if let Some(replay) = replay.filter(|replay| replay.has_times() && has_rate) {
            let path = replay.path.display();
            return Err(UsageError(format!(
                "{path} says when each request is due; leave out the rate, or \"at\""
            )));
        }
        if self.load.arrivals.is_some() && !has_rate {
            return Err(UsageError("--arrivals spaces requests at a rate; give one with --rate".to_owned()));
        }
        Ok(())
    }

    fn with(&self, name: &str, value: &str) -> Result<Self, UsageError> {
        let mut step = self.clone();
        step.name = format!("{} {name}={value}", self.name).trim_start().to_owned();
        if !set_load(&mut step.load, name, value).map_err(|why| wrong_value(name, value, &why))? {
            step.workload.apply(name, value, Path::new(""), LOAD_SETTINGS)?;
        }
        Ok(step)
    }
}

fn set_load(load: &mut LoadFlags, name: &str, value: &str) -> Result<bool, String> {
    match name {
        "clients" => load.clients = Some(values::count(value)?),
        "depth" => load.depth = Some(values::count(value)?),
        "rate" => load.rate = Some(values::rate(value)?),
        "arrivals" => {
            load.arrivals = Some(Arrivals::from_str(value, true).map_err(|_| "write constant or poisson")?)
        }
        "connections" => load.connections = Some(values::count(value)?),
        "threads" => load.threads = Some(values::count(value)?),
        "independent" => load.independent = values::switch(value)?,
        _ => return Ok(false),
    }
    Ok(true)
}

/// Gives a step for each combination of the swept values.
pub fn steps<W: Workload>(
    workload: W,
    load: &LoadFlags,
    sweeps: &[Sweep],
) -> Result<Vec<Step<W>>, UsageError> {
    let mut steps = vec![Step { name: String::new(), workload, load: load.clone() }];
    for (position, Sweep { name, values }) in sweeps.iter().enumerate() {
        if sweeps[..position].iter().any(|earlier| earlier.name == *name) {
            return Err(UsageError(format!("{} is swept twice; keep one --sweep", Quoted(name))));
        }
        if steps.len() * values.len() > MAX_RUNS {
            return Err(UsageError(format!("the sweeps make more than {MAX_RUNS} runs; use fewer values")));
        }
        let longer = steps.iter().flat_map(|step| values.iter().map(|value| step.with(name, value)));
        steps = longer.collect::<Result<_, _>>()?;
    }
    Ok(steps)
}

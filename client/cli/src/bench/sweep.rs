//! The runs that the flags ask for, each checked before the first begins.

use std::path::Path;
use std::str::FromStr;

use clap::ValueEnum;
use telegpu_graph::Quoted;

use super::flags::{Arrivals, Flags, LoadFlags};
use super::load::Target;
use super::script::Replay;
use super::workloads::{Workload, wrong_value};
use crate::WrongCall;
use crate::values;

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
    /// The swept values, such as `clients=2 depth=8`.
    pub name: String,
    pub workload: W,
    pub load: LoadFlags,
}

impl<W: Workload> Step<W> {
    fn with(&self, name: &str, value: &str) -> Result<Self, WrongCall> {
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

pub fn steps<W: Workload>(
    workload: W,
    flags: &Flags,
    target: &Target,
    replay: Option<&Replay>,
) -> Result<Vec<Step<W>>, WrongCall> {
    let mut steps = vec![Step { name: String::new(), workload, load: flags.load.clone() }];
    for (position, Sweep { name, values }) in flags.sweep.iter().enumerate() {
        if flags.sweep[..position].iter().any(|earlier| earlier.name == *name) {
            return Err(WrongCall(format!("{} is swept twice; keep one --sweep", Quoted(name))));
        }
        if steps.len() * values.len() > MAX_RUNS {
            return Err(WrongCall(format!("the sweeps make more than {MAX_RUNS} runs; use fewer values")));
        }
        let longer = steps.iter().flat_map(|step| values.iter().map(|value| step.with(name, value)));
        steps = longer.collect::<Result<_, _>>()?;
    }
    for Step { load, .. } in &steps {
        load.spread(target)?;
        let has_rate = load.rate.is_some() || flags.find_rate.is_some();
        if let Some(replay) = replay.filter(|replay| replay.has_times() && has_rate) {
            let path = replay.path.display();
            return Err(WrongCall(format!(
                "{path} says when each request is due; leave out the rate, or \"at\""
            )));
        }
        if load.arrivals.is_some() && !has_rate {
            return Err(WrongCall("--arrivals spaces requests at a rate; give one with --rate".to_owned()));
        }
    }
    Ok(steps)
}

//! The requests of a run: its workload's again and again, or those of a replay file.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::runtime::Handle;

use crate::input_cache::InputCache;
use crate::replay::Replay;
use crate::target::Target;
use crate::workloads::{Case, Route, Workload};

pub struct Script {
    pub label: String,
    /// Each different request is here once.
    pub cases: Vec<Case>,
    /// Requests are sent in this order. The numbers are positions in `cases`.
    pub order: Vec<usize>,
    /// Each request is due at this second. The list is empty if the load's flags decide the times.
    pub times: Vec<f64>,
    /// A replay has figures for each of its parts. These are their names, and each case's position among them.
    pub parts: Vec<String>,
    parts_of_cases: Vec<usize>,
    /// These are the devices that [`Workload::devices`] names, if any.
    pub devices: Option<BTreeSet<String>>,
}

impl Script {
    /// It blocks, so call it on a thread that may.
    pub fn new<W: Workload>(
        mut workload: W,
        replay: Option<&Replay>,
        target: &Target,
        cache: &mut InputCache,
    ) -> Result<Arc<Self>> {
        // A sweep may have named another model.
        Handle::current().block_on(workload.look_up(target))?;
        let Some(replay) = replay else {
            let (label, cases) = workload.cases(cache)?;
            return Ok(Arc::new(Self {
                label,
                order: cache.shuffled(cases.len()),
                cases,
                times: Vec::new(),
                parts: Vec::new(),
                parts_of_cases: Vec::new(),
                devices: workload.devices(),
            }));
        };
        let mut cases = Vec::new();
        let mut parts = Vec::new();
        let mut parts_of_cases = Vec::new();
        for (line, settings) in &replay.cases {
            let case = replay
                .vary(&workload, settings)
                .and_then(|mut workload| workload.look_up_case(target, cache));
            let case = case.with_context(|| format!("{}: line {line}", replay.path.display()))?;
            let kind = settings.get("workload").map_or(W::NAME, String::as_str);
            let name =
                settings.get("name").map_or_else(|| case.label.clone(), |name| format!("{kind} {name}"));
            let part = parts.iter().position(|known| *known == name).unwrap_or(parts.len());
            parts.extend((part == parts.len()).then_some(name));
            parts_of_cases.push(part);
            cases.push(case);
        }
        let is_mixed = replay.names_workloads();
        Ok(Arc::new(Self {
            label: format!(
                "{}, replayed from {}",
                if is_mixed { "a mix" } else { W::NAME },
                replay.path.display()
            ),
            cases,
            order: replay.order.clone(),
            times: replay.times.clone(),
            parts,
            parts_of_cases,
            devices: workload.devices().filter(|_| !is_mixed),
        }))
    }

    /// Counts how often a replay has each request. That tells two replays apart, wherever their files lie.
    pub fn replayed(&self) -> BTreeMap<String, u64> {
        let mut counts = vec![0; self.parts_of_cases.len()];
        for &case in self.order.iter().filter(|_| !self.parts.is_empty()) {
            counts[case] += 1;
        }
        let mut replayed = BTreeMap::new();
        for (case, count) in self.cases.iter().zip(counts) {
            *replayed.entry(case.label.clone()).or_default() += count;
        }
        replayed
    }

    /// Gives the part under which a case is counted, if there are several.
    pub fn part_of(&self, case: usize) -> Option<usize> {
        (self.parts.len() > 1).then(|| self.parts_of_cases[case])
    }

    /// Gives the most that any request needs of its connection.
    pub fn route(&self) -> Route {
        self.cases.iter().map(|case| case.route).max().unwrap_or(Route::Lease)
    }

    /// Gives the position of the case that moves the most bytes.
    pub fn heaviest(&self) -> usize {
        (0..self.cases.len()).max_by_key(|&case| self.cases[case].bytes).unwrap_or(0)
    }
}

//! The requests of a run: its workload's again and again, or those of a replay file.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::input_cache::InputCache;
use crate::replay::Replay;
use crate::workloads::{Case, Workload};

pub struct Script {
    pub label: String,
    /// Each different request is here once.
    pub cases: Vec<Case>,
    /// Requests are sent in this order. The numbers are positions in `cases`.
    pub order: Vec<usize>,
    /// Each request is due at this second. The list is empty if the load's flags decide the times.
    pub times: Vec<f64>,
    /// These are the devices that [`Workload::devices`] names, if any.
    pub devices: Option<BTreeSet<String>>,
}

impl Script {
    pub fn new<W: Workload>(
        workload: &W,
        replay: Option<&Replay>,
        cache: &mut InputCache,
    ) -> Result<Arc<Self>> {
        let devices = workload.devices();
        let Some(replay) = replay else {
            let (label, cases) = workload.cases(cache)?;
            return Ok(Arc::new(Self {
                label,
                order: cache.shuffled(cases.len()),
                cases,
                times: Vec::new(),
                devices,
            }));
        };
        let cases = replay.cases.iter().map(|(line, settings)| {
            let case = replay.vary(workload, settings).and_then(|workload| workload.case(cache));
            case.with_context(|| format!("{}: line {line}", replay.path.display()))
        });
        Ok(Arc::new(Self {
            label: format!("{}, replayed from {}", W::NAME, replay.path.display()),
            cases: cases.collect::<Result<_>>()?,
            order: replay.order.clone(),
            times: replay.times.clone(),
            devices,
        }))
    }

    /// Gives the position of the case that moves the most bytes.
    pub fn heaviest(&self) -> usize {
        (0..self.cases.len()).max_by_key(|&case| self.cases[case].bytes).unwrap_or(0)
    }
}

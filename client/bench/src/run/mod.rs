//! The figures of one run.

mod tester;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use serde::Serialize;

use crate::check::Checks;
use crate::load::{
    self, Cause, Figures, Idle, Load, LoadFlags, Measurement, Pace, PhaseResult, Second, Totals,
};
use crate::script::Script;
use crate::stop::StopSignal;
use crate::target::Target;
use crate::units::{self, micros};
use tester::Tester;

/// The distribution has this many points for each further nine, as from p99 to p99.9.
const POINTS_PER_NINE: f64 = 8.0;

#[derive(Clone, Serialize)]
pub struct Run {
    /// The name sets the run apart from the others of a sweep or a search. It is empty for a lone run.
    pub name: String,
    pub label: String,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub replayed: BTreeMap<String, u64>,
    pub devices: BTreeSet<String>,
    pub load: Settings,
    /// A run is complete if it was not stopped early.
    #[serde(rename = "complete")]
    pub is_complete: bool,
    /// The time counts up to the last answer, if that came after the planned end.
    pub elapsed_s: f64,
    #[serde(flatten)]
    pub figures: Figures,
    /// This many requests were due, and had still not been sent a second after the end.
    pub unsent: u64,
    /// A client's requests failed for this long at most, from a first failure to the next success.
    pub longest_outage_s: f64,
    /// A closed loop has these two beside its latencies, since it sends nothing during a stall.
    pub p99_with_stalls_us: Option<f64>,
    pub p999_with_stalls_us: Option<f64>,
    /// This many requests have a latency.
    #[serde(skip)]
    pub samples: u64,
    pub errors_by_reason: BTreeMap<&'static str, Cause>,
    pub shed_by_reason: BTreeMap<&'static str, Cause>,
    pub split_us: Option<Split>,
    pub batch_size: Option<BatchSizes>,
    pub idle: Idle,
    pub check: Checks,
    pub tester: Tester,
    pub notes: Vec<String>,
    pub tokens: Vec<Token>,
    pub mix: Vec<Part>,
    pub distribution: Vec<Percentile>,
    pub seconds: Vec<Second>,
}

#[derive(Clone, Serialize)]
pub struct Settings {
    pub pace: &'static str,
    pub rate: Option<f64>,
    pub clients: usize,
    pub depth: usize,
    pub connections: usize,
    pub threads: usize,
    pub independent: bool,
    pub duration_s: f64,
    pub requests: Option<u64>,
    pub timeout_s: Option<f64>,
    pub warmup_s: f64,
    pub seed: u64,
}

/// The mean latency, in parts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Split {
    /// A request is held from when it is due until it is sent.
    pub held: f64,
    pub network: f64,
    pub queue: f64,
    pub transfer: f64,
    pub device: f64,
}

/// The rows of the batches that the requests ran in. Each request counts once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct BatchSizes {
    pub mean: f64,
    pub p50: u64,
    pub max: u64,
}

#[derive(Clone, Serialize)]
pub struct Token {
    pub line: usize,
    #[serde(flatten)]
    pub figures: Figures,
}

/// The figures of one kind of request in a replay.
#[derive(Clone, Serialize)]
pub struct Part {
    pub name: String,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Clone, Serialize)]
pub struct Percentile {
    pub percent: f64,
    pub latency_us: f64,
}

impl Run {
    /// Puts the server under load once. Gives `None` if the tester was stopped before there was any load.
    pub async fn measure(
        name: &str,
        flags: &LoadFlags,
        script: &Arc<Script>,
        target: &Target,
        stop: &StopSignal,
    ) -> Result<Option<Self>> {
        let measurement = load::run(name, flags, script, target, stop).await?;
        Ok(measurement.map(|measurement| Self::new(name, script, measurement)))
    }

    fn new(name: &str, script: &Script, measurement: Measurement) -> Self {
        let Measurement { load, devices, idle, is_complete, checks, phase } = measurement;
        let PhaseResult { elapsed, totals, seconds, thread_usages } = phase;
        let tokens =
            totals.tokens.iter().map(|(&line, tally)| Token { line, figures: tally.figures(elapsed) });
        let mix = totals
            .parts
            .iter()
            .map(|(&part, tally)| Part { name: script.parts[part].clone(), figures: tally.figures(elapsed) });
        let samples = totals.all.latencies();
        let with_stalls = |percent| {
            (load.pace == Pace::Closed && samples > 0).then(|| totals.all.percentile_with_stalls(percent))
        };
        let mut run = Self {
            name: name.to_owned(),
            label: script.label.clone(),
            replayed: script.replayed(),
            devices,
            load: Settings::of(&load, elapsed),
            is_complete,
            elapsed_s: elapsed.as_secs_f64(),
            figures: totals.all.figures(elapsed),
            unsent: totals.unsent,
            longest_outage_s: totals.longest_outage.as_secs_f64(),
            p99_with_stalls_us: with_stalls(99.0),
            p999_with_stalls_us: with_stalls(99.9),
            samples,
            split_us: Split::of(&totals, &idle),
            batch_size: BatchSizes::of(&totals.batch_sizes),
            idle,
            check: checks,
            tester: Tester::of(&totals, &thread_usages),
            notes: Vec::new(),
            tokens: tokens.collect(),
            mix: mix.collect(),
            distribution: distribution(&totals),
            seconds,
            errors_by_reason: totals.errors,
            shed_by_reason: totals.shed,
        };
        run.notes = run.notes();
        run
    }

    fn notes(&self) -> Vec<String> {
        let stopped = (!self.is_complete).then(|| match self.figures.requests {
            0 => "the run was stopped before any request was measured".to_owned(),
            _ => {
                format!("the run was stopped early; the figures are for {} s", units::number(self.elapsed_s))
            }
        });
        let unsent = (self.unsent > 0).then(|| {
            format!(
                "{} requests were due and never sent; the percentiles count the time they had waited by the end",
                self.unsent
            )
        });
        let is_held =
            self.split_us.is_some_and(|split| split.held - self.tester.delay_us > split.total() / 2.0);
        let held = is_held.then(|| {
            format!(
                "most of the latency is time spent waiting for room, at --depth {}: the server fell behind, or the depth is too low for this rate",
                self.load.depth
            )
        });
        let unchecked = self
            .check
            .first_not_done
            .as_ref()
            .map(|first| format!("{} checks could not be done: {first}", self.check.not_done));
        [stopped, self.tester.note.clone(), held, unsent, unchecked].into_iter().flatten().collect()
    }
}

fn distribution(totals: &Totals) -> Vec<Percentile> {
    let tails = (0..).map(|point| 0.1_f64.powf(f64::from(point) / POINTS_PER_NINE));
    let percents =
        tails.take_while(|tail| tail * totals.all.latencies() as f64 >= 1.0).map(|tail| 100.0 * (1.0 - tail));
    percents.map(|percent| Percentile { percent, latency_us: totals.all.percentile(percent) }).collect()
}

impl Settings {
    pub fn of(load: &Load, elapsed: Duration) -> Self {
        let duration = if load.requests.is_some() { load.duration.min(elapsed) } else { load.duration };
        let (pace, rate) = match load.pace {
            Pace::Closed => ("closed", None),
            Pace::Constant(rate) => ("constant", Some(rate)),
            Pace::Poisson(rate) => ("poisson", Some(rate)),
            Pace::Replayed => ("replayed", None),
        };
        Self {
            pace,
            rate,
            clients: load.topology.clients,
            depth: load.depth,
            connections: load.topology.connections,
            threads: load.topology.threads,
            independent: load.is_independent,
            duration_s: duration.as_secs_f64(),
            requests: load.requests,
            timeout_s: load.timeout.map(|timeout| timeout.as_secs_f64()),
            warmup_s: load.warmup.as_secs_f64(),
            seed: load.seed,
        }
    }
}

impl BatchSizes {
    fn of(counts: &BTreeMap<u64, u64>) -> Option<Self> {
        let requests: u64 = counts.values().sum();
        let rows: f64 = counts.iter().map(|(&size, &count)| size as f64 * count as f64).sum();
        let mut passed = 0;
        let (&p50, _) = counts.iter().find(|&(_, count)| {
            passed += count;
            2 * passed >= requests
        })?;
        Some(Self { mean: rows / requests as f64, p50, max: *counts.keys().last()? })
    }
}

impl Split {
    fn of(totals: &Totals, idle: &Idle) -> Option<Self> {
        idle.round_trip_us?;
        let count = Some(totals.all.latencies() as f64).filter(|&count| count > 0.0)?;
        let mean = |sum: Duration| micros(sum) / count;
        let weight = totals.all.bytes / count / idle.bytes.max(1) as f64;
        Some(Self::estimate(
            mean(totals.latency),
            mean(totals.held_back),
            mean(totals.device_time),
            weight,
            idle,
        ))
    }

    /// A reply tells only the device's time. Network and transfer are taken to cost what they did for an
    /// idle request, which moved `1 / weight` times the bytes. The rest is waiting.
    fn estimate(latency: f64, held: f64, device: f64, weight: f64, idle: &Idle) -> Self {
        let rest = (latency - held - device).max(0.0);
        let round_trip = idle.round_trip_us.unwrap_or(0.0);
        let network = round_trip.min(idle.overhead_us).min(rest);
        let transfer = (weight * (idle.overhead_us - round_trip).max(0.0)).min(rest - network);
        Self { held, network, queue: rest - network - transfer, transfer, device }
    }

    pub fn parts(&self) -> [(&'static str, f64); 5] {
        let Self { held, network, queue, transfer, device } = *self;
        [("held", held), ("network", network), ("queue", queue), ("transfer", transfer), ("device", device)]
    }

    /// Leaves out the parts that the workload does not have, such as the device's time in a ping.
    pub fn present_parts(&self) -> Vec<(&'static str, f64)> {
        self.parts().into_iter().filter(|&(_, part)| part > 0.0).collect()
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().map(|(_, part)| part).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_request_counts_once_among_the_batch_sizes() {
        let sizes = BatchSizes::of(&BTreeMap::from([(1, 3), (4, 4), (31, 3)]));
        assert_eq!(sizes, Some(BatchSizes { mean: 11.2, p50: 4, max: 31 }));
        assert_eq!(BatchSizes::of(&BTreeMap::new()), None);
    }

    #[test]
    fn what_an_idle_request_does_not_explain_is_queue() {
        let idle = Idle { round_trip_us: Some(50.0), request_us: 470.0, overhead_us: 450.0, bytes: 1 << 20 };
        let parts = |latency, weight| {
            Split::estimate(latency, 5.0, 20.0, weight, &idle).parts().map(|(_, part)| part)
        };
        assert_eq!(parts(1000.0, 0.5), [5.0, 50.0, 725.0, 200.0, 20.0]);
        assert_eq!(parts(1000.0, 0.0), [5.0, 50.0, 925.0, 0.0, 20.0]);
        assert_eq!(parts(100.0, 1.0), [5.0, 50.0, 0.0, 25.0, 20.0]);
    }
}

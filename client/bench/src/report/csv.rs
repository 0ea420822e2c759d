//! The report as one table: a row for each run, followed by one for each of its seconds and each part of its mix.

use anyhow::Result;
use serde::Serialize;
use telegpu_graph::printable;

use super::contents::Report;
use crate::load::{Figures, Latency};
use crate::run::Run;

#[derive(Serialize)]
struct Row<'a> {
    /// This is `run` for a whole run's row, `second` for one second's, and `mix` for that of one kind of request.
    scope: &'static str,
    run: &'a str,
    workload: &'a str,
    second: Option<u64>,
    clients: usize,
    depth: usize,
    rate: Option<f64>,
    requests: u64,
    succeeded: u64,
    errors: u64,
    shed: u64,
    requests_per_second: f64,
    tflop_per_second: Option<f64>,
    gb_per_second: Option<f64>,
    mean_us: Option<f64>,
    p50_us: Option<f64>,
    p90_us: Option<f64>,
    p99_us: Option<f64>,
    p999_us: Option<f64>,
    max_us: Option<f64>,
    held_us: Option<f64>,
    network_us: Option<f64>,
    queue_us: Option<f64>,
    transfer_us: Option<f64>,
    device_us: Option<f64>,
    unsent: Option<u64>,
    checked: Option<u64>,
    wrong: Option<u64>,
    tester_bottleneck: Option<bool>,
    tokens_per_second: Option<f64>,
    mean_batch_size: Option<f64>,
}

pub fn render(report: &Report) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for (run, number) in report.every_run().iter().zip(1..) {
        let name = if report.runs.is_empty() { run.name.clone() } else { run.title(number) };
        // These and the names of parts begin with a name of the tester's own, so no spreadsheet takes them for a formula.
        let texts = [&name, &run.label].map(|text| printable(text));
        writer.serialize(row("run", run, &texts, &run.figures))?;
        for second in &run.seconds {
            writer.serialize(Row {
                second: Some(second.second),
                ..row("second", run, &texts, &second.figures)
            })?;
        }
        for part in &run.mix {
            writer.serialize(Row {
                workload: &printable(&part.name),
                ..row("mix", run, &texts, &part.figures)
            })?;
        }
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

fn row<'a>(scope: &'static str, run: &Run, [name, label]: &'a [String; 2], figures: &Figures) -> Row<'a> {
    let latency = |part: fn(Latency) -> f64| figures.latency_us.map(part);
    let whole = (scope == "run").then_some(run);
    let split = whole.and_then(|run| run.split_us);
    Row {
        scope,
        run: name,
        workload: label,
        second: None,
        clients: run.load.clients,
        depth: run.load.depth,
        rate: run.load.rate,
        requests: figures.requests,
        succeeded: figures.succeeded,
        errors: figures.errors,
        shed: figures.shed,
        requests_per_second: figures.requests_per_second,
        tflop_per_second: figures.tflop_per_second,
        gb_per_second: figures.gb_per_second,
        mean_us: latency(|latency| latency.mean),
        p50_us: latency(|latency| latency.p50),
        p90_us: latency(|latency| latency.p90),
        p99_us: latency(|latency| latency.p99),
        p999_us: latency(|latency| latency.p999),
        max_us: latency(|latency| latency.max),
        held_us: split.map(|split| split.held),
        network_us: split.map(|split| split.network),
        queue_us: split.map(|split| split.queue),
        transfer_us: split.map(|split| split.transfer),
        device_us: split.map(|split| split.device),
        unsent: whole.map(|run| run.unsent),
        checked: whole.map(|run| run.check.checked),
        wrong: whole.map(|run| run.check.wrong),
        tester_bottleneck: whole.map(|run| run.tester.bottleneck),
        tokens_per_second: figures.tokens_per_second,
        mean_batch_size: whole.and_then(|run| Some(run.batch_size?.mean)),
    }
}

//! Tries a model on made-up requests before it is served, to see whether its config changes its results.
//!
//! `samples` makes the requests, a `runner` puts one form of the model on a device, and `difference` measures
//! how far two results lie apart. `sections` tries `[padding]` and `[batching]`, and this file tries `precision`.

mod difference;
mod runner;
mod samples;
mod sections;

use std::sync::Arc;

use telegpu_graph::{DType, Error, Quoted, Reason, Result, printable, refuse};
use telegpu_proto::v1::{ModelTrial, TrialKind, TrialVerdict};
use telegpu_runtime::scheduler::Scheduler;

use super::model::Model;
use super::replica::is_overflow;
use crate::host::Host;
use runner::{Case, Runner};
use samples::FloatRange;
use sections::{Measured, SHORT_CASES, Section};

/// What the model gave as it was exported, without `precision`.
struct Baseline {
    cases: Vec<Case>,
    /// The trial of each section, in the exported precision. Small effects show there, which 16 bits would
    /// hide in their rounding.
    sections: Vec<Result<Measured>>,
}

/// Runs the trials, and returns the model as it may be served. `exported` is the same model without its
/// `precision` setting.
pub async fn try_out(model: Model, exported: Option<Model>, host: &Arc<Host>) -> Result<Model> {
    if exported.is_none() && !model.layout.is_bucketed() {
        return Ok(model);
    }
    let model = Arc::new(model);
    let scheduler = host.supervisor.place(host.devices_for(&model.config)[0])?;
    let trials = run_trials(&model, exported, &scheduler, host).await;
    // If the worker was lost, the trials prove nothing, and the model must not be served untried by the next worker.
    if let Some(loss) = scheduler.link.loss() {
        return Err(loss.clone());
    }
    let trials = trials?;
    for trial in trials.iter().filter(|trial| trial.verdict() != TrialVerdict::Passed) {
        tracing::warn!("version {} of {}: {}", model.version, Quoted(&model.name), printable(&trial.note));
    }
    tokio::task::spawn_blocking(move || Arc::unwrap_or_clone(model).after(trials))
        .await
        .map_err(Error::internal)?
}

async fn run_trials(
    model: &Arc<Model>,
    exported: Option<Model>,
    scheduler: &Arc<Scheduler>,
    host: &Arc<Host>,
) -> Result<Vec<ModelTrial>> {
    let sections = Section::all_of(model);
    // The exported model is measured and freed first, so that both forms need not fit on the device at once.
    let baseline = match exported {
        Some(exported) => Some(Baseline::measure(Arc::new(exported), &sections, scheduler, host).await),
        None => None,
    };
    let runner = Runner::start(model.clone(), scheduler, host).await?;
    let mut trials = Vec::new();
    let mut precision_error = 0.0;
    if let (Some(baseline), Some(dtype)) = (&baseline, model.config.precision) {
        let outcome = try_precision(&runner, dtype, baseline).await?;
        precision_error = outcome.as_ref().map_or(0.0, |measured| measured.difference);
        trials.push(report(TrialKind::Precision, "precision", outcome));
    }
    let baseline = baseline.and_then(Result::ok);
    for (position, section) in sections.into_iter().enumerate() {
        let as_exported = baseline.as_ref().and_then(|baseline| baseline.sections[position].clone().ok());
        let outcome = match as_exported {
            Some(measured) if measured.differs() => Ok(measured),
            // A mask could still leak in 16 bits, which the short requests would show.
            Some(measured) => match section.try_briefly(&runner, precision_error).await {
                Ok(as_served) if as_served.differs() => Ok(as_served),
                Err(error) if is_overflow(&error) => return Err(overflowed(error)),
                _ => Ok(measured),
            },
            None => section.try_fully(&runner, precision_error).await,
        };
        let is_untried_batching = outcome.is_err() && section.kind() == TrialKind::Batching;
        let mut trial = report(section.kind(), section.name(), outcome);
        if is_untried_batching && let Some(node) = sections::node_across_rows(model) {
            trial.set_verdict(TrialVerdict::Differs);
            trial.note = format!(
                "it is served without [batching], since node {} combines a batch's rows",
                Quoted(node)
            );
        }
        trials.push(trial);
    }
    Ok(trials)
}

impl Baseline {
    async fn measure(
        exported: Arc<Model>,
        sections: &[Section],
        scheduler: &Arc<Scheduler>,
        host: &Arc<Host>,
    ) -> Result<Self> {
        let runner = Runner::start(exported, scheduler, host).await?;
        let mut cases = runner.cases(runner.long_length(), 1, FloatRange::USUAL).await?;
        cases.extend(
            runner.cases(runner.short_length(), SHORT_CASES, FloatRange::USUAL).await.unwrap_or_default(),
        );
        let mut outcomes = Vec::new();
        for section in sections {
            outcomes.push(section.try_fully(&runner, 0.0).await);
        }
        Ok(Self { cases, sections: outcomes })
    }
}

/// Compares the model in `dtype` with its baseline. The outer error fails the load, and the inner one says
/// why the trial could not run.
async fn try_precision(
    runner: &Runner,
    dtype: DType,
    baseline: &Result<Baseline>,
) -> Result<Result<Measured>> {
    let outcome = match baseline {
        Ok(baseline) => compare_with(runner, dtype, &baseline.cases).await,
        // Where only 16 bits fit on the device there is nothing to compare with, but an overflow still shows.
        Err(cause) if cause.reason() == Reason::OutOfMemory => runner
            .cases(runner.long_length(), 1, FloatRange::USUAL)
            .await
            .and(Err(cause.clone().within("in f32"))),
        Err(cause) => return Ok(Err(cause.clone().within("in f32"))),
    };
    match outcome {
        Err(error) if is_overflow(&error) => Err(overflowed(error)),
        Ok(measured) if measured.differs() => {
            refuse!(
                InvalidRequest,
                r#"in {dtype}, the results of trial requests are {} off those in f32, and the limit is {}; set precision = "f32" in model.toml"#,
                ModelTrial::percent(measured.difference),
                ModelTrial::percent(measured.limit)
            )
        }
        outcome => Ok(outcome),
    }
}

async fn compare_with(runner: &Runner, dtype: DType, cases: &[Case]) -> Result<Measured> {
    let mut pairs = Vec::new();
    for case in cases {
        pairs.push((case.outputs.clone(), runner.run_plain(&case.inputs).await?));
    }
    Ok(Measured {
        difference: difference::measure(pairs, difference::Ties::MayFlip).await?,
        limit: if dtype == DType::F16 { 0.02 } else { 0.1 },
        length: cases.iter().map(|case| case.length).max().unwrap_or(1),
    })
}

fn overflowed(error: Error) -> Error {
    error.reason().error(format!(
        r#"a trial request overflows f16, so set precision = "bf16" or "f32" in model.toml. It failed with: {}"#,
        error.message()
    ))
}

impl Measured {
    fn differs(&self) -> bool {
        self.difference > self.limit
    }
}

fn report(kind: TrialKind, setting: &str, outcome: Result<Measured>) -> ModelTrial {
    let (verdict, note) = match &outcome {
        Ok(measured) if measured.differs() => {
            let difference = ModelTrial::percent(measured.difference);
            let cause = match kind {
                TrialKind::Padding => "padding a trial request",
                _ => "batching trial requests",
            };
            let note =
                format!("it is served without {setting}, since {cause} changed a result by {difference}");
            (TrialVerdict::Differs, note)
        }
        Ok(_) => (TrialVerdict::Passed, String::new()),
        Err(cause) => {
            (TrialVerdict::NotRun, format!("the trial of {setting} could not run: {}", cause.message()))
        }
    };
    let measured = outcome.ok();
    ModelTrial {
        kind: kind.into(),
        verdict: verdict.into(),
        difference: measured.map(|measured| measured.difference),
        limit: measured.map(|measured| measured.limit),
        length: measured.map(|measured| measured.length),
        note,
    }
}

//! The command line of `telegpu bench`, and its course from the flags to the report.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use telegpu_files::note;
use tokio::task::spawn_blocking;

use crate::baseline::{Baseline, BaselineFlags};
use crate::input_cache::InputCache;
use crate::load::{Load, LoadFlags};
use crate::replay::Replay;
use crate::report::{OutputFlags, Report};
use crate::run::{Run, Settings};
use crate::script::Script;
use crate::stop::StopSignal;
use crate::sweep::{self, Step, Sweep};
use crate::target::{Server, Target};
use crate::thresholds::Thresholds;
use crate::units::micros;
use crate::workloads::{Download, Embed, Gemm, Launch, Model, Ping, Upload, Workload};
use crate::{search, values};

/// A comparison that comes out near its limit takes up to this many more runs.
const RUNS_IN_DOUBT: usize = 4;

#[derive(Subcommand)]
pub enum Command {
    /// A call that does no work
    Ping(Call<Ping>),
    /// A matrix product
    Gemm(Call<Gemm>),
    /// A launch of a cached graph
    Launch(Call<Launch>),
    /// A request to a served model
    Model(Call<Model>),
    /// Texts to embed, over HTTP, for any server with OpenAI's API
    Embed(Box<Call<Embed>>),
    /// A tensor, copied to the device
    Upload(Call<Upload>),
    /// A tensor, copied from the device
    Download(Call<Download>),
}

#[derive(Args)]
pub struct Call<W: Args> {
    #[command(flatten)]
    workload: W,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Args)]
struct Flags {
    #[command(flatten)]
    load: LoadFlags,
    /// Take the requests from a file with a JSON object on each line, such as {"at": 0.25, "shape": "64x64x8"}
    #[arg(long, value_name = "FILE")]
    replay: Option<PathBuf>,
    /// Run once for each value of a flag, such as clients=1,2,4. Several sweeps run every combination
    #[arg(long, value_name = "NAME=A,B,...")]
    sweep: Vec<Sweep>,
    /// Search for the highest rate whose p99 latency stays within this time
    #[arg(long, value_name = "P99", value_parser = values::positive_time, conflicts_with_all = ["sweep", "rate", "requests", "repeat"])]
    find_rate: Option<Duration>,
    /// Make each run this many times, on new connections. A baseline is the steadier for it [default: 1]
    #[arg(long, value_name = "N", value_parser = values::count)]
    repeat: Option<usize>,
    #[command(flatten)]
    baseline: BaselineFlags,
    #[command(flatten)]
    thresholds: Thresholds,
    #[command(flatten)]
    output: OutputFlags,
}

pub enum Ending {
    Finished,
    Interrupted,
}

/// Runs a benchmark. If `interrupt` completes, the load stops early, and the report covers what was measured.
pub async fn run(
    server: Server,
    command: Command,
    interrupt: impl Future<Output = ()> + Send + 'static,
) -> Result<Ending> {
    match command {
        Command::Ping(call) => bench(server, call, interrupt).await,
        Command::Gemm(call) => bench(server, call, interrupt).await,
        Command::Launch(call) => bench(server, call, interrupt).await,
        Command::Model(call) => bench(server, call, interrupt).await,
        Command::Embed(call) => bench(server, *call, interrupt).await,
        Command::Upload(call) => bench(server, call, interrupt).await,
        Command::Download(call) => bench(server, call, interrupt).await,
    }
}

async fn bench<W: Workload + Args>(
    server: Server,
    Call { mut workload, flags }: Call<W>,
    interrupt: impl Future<Output = ()> + Send + 'static,
) -> Result<Ending> {
    let outputs = flags.output.prepare()?;
    let target = Target::new(server, flags.load.tokens.as_deref(), flags.load.spin)?;
    let replay = flags.replay.as_deref().map(Replay::read).transpose()?.map(Arc::new);
    let baseline = flags.baseline.read()?;
    workload.look_up(&target).await?;
    let steps = sweep::steps(workload, &flags.load, &flags.sweep)?;
    for step in &steps {
        step.check(&target, replay.as_deref(), flags.find_rate.is_some())?;
        baseline
            .iter()
            .try_for_each(|baseline| baseline.check_has(&step.name, flags.find_rate.map(micros)))?;
    }
    for path in flags.replay.iter().chain(&flags.load.tokens).chain(&flags.baseline.baseline) {
        outputs.refuse_overwriting(&path.to_string_lossy())?;
    }
    for Step { workload, .. } in &steps {
        let replayed = replay.as_ref().map(|replay| replay.sources(workload)).transpose()?;
        for source in workload.sources().iter().chain(replayed.iter().flatten()) {
            outputs.refuse_overwriting(source)?;
        }
    }

    let stop = StopSignal::on(interrupt);
    let mut runs = Vec::new();
    let outcome =
        measure(&steps, &flags, replay.as_ref(), baseline.as_ref(), &target, &stop, &mut runs).await;
    if let Err(error) = &outcome {
        stop.fail(format!("{error:#}"));
    }
    if let Some((baseline, run)) = baseline.as_ref().zip(runs.last_mut()) {
        let remark = baseline.remark_on(run);
        run.notes.extend(remark);
    }
    let search = flags.find_rate.map(|bound| search::Outcome::of(bound, &runs));
    let changes = match (&baseline, &search) {
        (None, _) => Vec::new(),
        (Some(baseline), Some(search)) => Vec::from_iter(baseline.change_of_search(search)),
        (Some(baseline), None) => {
            steps.iter().flat_map(|step| baseline.changes_of(&step.name, &runs)).collect()
        }
    };
    // What was measured is reported, whatever became of the later runs.
    let report = Report::new(W::NAME, target.address(), runs, search, changes, &flags.thresholds, &stop);
    let written = report.as_ref().map_or(Ok(()), |report| outputs.write(report));
    if stop.is_interrupt() {
        written?;
        note(if report.is_some() { "interrupted" } else { "interrupted before the first request" });
        return Ok(Ending::Interrupted);
    }
    outcome.and(written)?;
    match report.filter(|report| !report.failures.is_empty()) {
        Some(report) => bail!("{}", report.failures.join("; ")),
        None => Ok(Ending::Finished),
    }
}

async fn measure(
    steps: &[Step<impl Workload>],
    flags: &Flags,
    replay: Option<&Arc<Replay>>,
    baseline: Option<&Baseline>,
    target: &Target,
    stop: &StopSignal,
    runs: &mut Vec<Run>,
) -> Result<()> {
    for Step { name, workload, load } in steps {
        let step = async {
            // Large inputs take seconds to make, and an interrupt should not wait for them.
            let workload = workload.clone();
            let replay = replay.cloned();
            let script_target = target.clone();
            let mut cache = InputCache::new(load.seed);
            let script = tokio::select! {
                script = spawn_blocking(move || Script::new(workload, replay.as_deref(), &script_target, &mut cache)) => script??,
                _ = stop.wait() => return Ok(()),
            };
            if let Some(baseline) = baseline {
                // A search's trials are open loops, whose rate does not matter here.
                let load = LoadFlags { rate: flags.find_rate.map(|_| 1.0).or(load.rate), ..load.clone() };
                let settings = Settings::of(&Load::new(&load, &script, target)?, Duration::ZERO);
                baseline.check_fits(name, &script, &settings, flags.find_rate.map(micros))?;
            }
            if let Some(bound) = flags.find_rate {
                return search::run(bound, load, &script, target, stop, runs).await;
            }
            let repeats = flags.repeat.unwrap_or(1);
            for done in 0..repeats + RUNS_IN_DOUBT {
                let is_in_doubt = || baseline.is_some_and(|baseline| baseline.is_in_doubt(name, runs));
                if stop.time().is_some() || (done >= repeats && !is_in_doubt()) {
                    break;
                }
                runs.extend(Run::measure(name, load, &script, target, stop).await?);
            }
            anyhow::Ok(())
        };
        step.await
            .map_err(|error| if name.is_empty() { error } else { error.context(format!("at {name}")) })?;
        if stop.time().is_some() {
            break;
        }
    }
    Ok(())
}

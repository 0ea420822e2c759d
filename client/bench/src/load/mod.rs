//! One run: connect, prepare, time an idle request, warm up, measure.

mod caller;
mod client_pool;
mod context;
mod flags;
mod idle;
mod plan;
mod progress;
mod recorder;
mod schedule;
mod tally;
mod thread_usage;
mod timeline;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

pub use flags::{Arrivals, LoadFlags};
pub use idle::Idle;
pub use plan::{Load, Pace};
pub use recorder::Totals;
pub use tally::{Cause, Figures, Latency};
pub use thread_usage::ThreadUsage;
pub use timeline::Second;

use crate::check::Checks;
use crate::script::Script;
use crate::stop::StopSignal;
use crate::target::Target;
use crate::units;
use client_pool::ClientPool;
use context::{Phase, RunContext};
use progress::Progress;
use recorder::Recorder;
use timeline::Timeline;

const CATCH_UP: Duration = Duration::from_secs(1);
const REFRESH: Duration = Duration::from_millis(100);

pub struct Measurement {
    pub load: Load,
    pub devices: BTreeSet<String>,
    pub idle: Idle,
    /// Whether the run went on to its planned end.
    pub is_complete: bool,
    pub checks: Checks,
    pub phase: PhaseResult,
}

pub struct PhaseResult {
    pub elapsed: Duration,
    pub totals: Totals,
    pub seconds: Vec<Second>,
    /// There is an entry for each of the tester's threads.
    pub thread_usages: Vec<ThreadUsage>,
}

/// Measures one run. Gives `None` if the tester was stopped before there was any load.
pub async fn run(
    name: &str,
    flags: &LoadFlags,
    script: &Arc<Script>,
    target: &Target,
    stop: &StopSignal,
) -> Result<Option<Measurement>> {
    let context = Arc::new(RunContext {
        load: Load::new(flags, script, target)?,
        script: script.clone(),
        stop: stop.clone(),
        checks: Mutex::new(Checks::new(script.cases.iter().map(|case| &case.oracle), !flags.no_check)),
    });
    let mut pool = ClientPool::start(&context)?;
    let outcome = measure(name, &context, &mut pool, target).await;
    pool.close().await;
    outcome
}

async fn measure(
    name: &str,
    context: &RunContext,
    pool: &mut ClientPool,
    target: &Target,
) -> Result<Option<Measurement>> {
    let load = &context.load;
    let progress = Progress::new(name);
    let idle = tokio::select! {
        biased;
        _ = context.stop.wait() => return Ok(None),
        idle = pool.set_up(target) => idle?,
    };
    if !load.warmup.is_zero() {
        let phase =
            Phase { start: Instant::now(), duration: load.warmup, requests: None, catch_up: Duration::ZERO };
        run_phase(context, pool, "warming up", phase, &progress).await?;
    }
    let phase =
        Phase { start: Instant::now(), duration: load.duration, requests: load.requests, catch_up: CATCH_UP };
    let phase = run_phase(context, pool, "measuring", phase, &progress).await?;
    let checks = context.checks.lock().clone();
    let is_complete = context.stop.time().is_none();
    Ok(Some(Measurement { load: *load, devices: pool.devices(), idle, is_complete, checks, phase }))
}

async fn run_phase(
    context: &RunContext,
    pool: &mut ClientPool,
    activity: &'static str,
    phase: Phase,
    progress: &Progress,
) -> Result<PhaseResult> {
    let recorders = pool.recorders(phase);
    let mut timeline = Timeline::default();
    progress.begin(activity, phase.duration);
    let follow = async {
        loop {
            tokio::time::sleep(REFRESH).await;
            let elapsed = phase.start.elapsed();
            timeline.advance(&recorders, elapsed);
            progress.show(elapsed, phase.requests, &recorders, timeline.latest());
        }
    };
    let (end, thread_usages) = tokio::select! {
        finished = pool.run_phase(phase, &recorders) => finished?,
        never = follow => never,
        never = stop_if_stuck(context, &recorders) => never,
    };
    let elapsed = end.saturating_duration_since(phase.start);
    let seconds = timeline.finish(&recorders, elapsed);
    Ok(PhaseResult { elapsed, seconds, totals: Totals::of(&recorders), thread_usages })
}

/// Ends a run that has only a count to end it, once its requests have stopped succeeding. It never returns.
async fn stop_if_stuck<T>(context: &RunContext, recorders: &[Arc<Mutex<Recorder>>]) -> T {
    let Some(patience) = context.load.patience() else { return std::future::pending().await };
    let mut succeeded = 0;
    let mut since = Instant::now();
    while since.elapsed() < patience {
        tokio::time::sleep(REFRESH).await;
        let total = recorders.iter().map(|recorder| recorder.lock().totals.all.succeeded).sum();
        if std::mem::replace(&mut succeeded, total) != total {
            since = Instant::now();
        }
    }
    let time = units::time(units::micros(patience));
    context.stop.fail(format!("no request has succeeded for {time}; to wait longer, raise --drain"));
    std::future::pending().await
}

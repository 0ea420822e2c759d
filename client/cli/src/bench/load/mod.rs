//! One run: connect, prepare, time an idle request, warm up, measure.

mod caller;
mod crew;
mod idle;
mod meter;
mod plan;
mod progress;
mod recorder;
mod schedule;
mod tally;
mod target;
mod timeline;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

pub use idle::Idle;
pub use meter::Strain;
pub use plan::{Load, Pace};
pub use recorder::Totals;
pub use tally::{Cause, Figures, Latency};
pub use target::Target;
pub use timeline::Second;

use super::check::Checks;
use super::flags::LoadFlags;
use super::halt::Halt;
use super::report::Run;
use super::script::Script;
use crew::Crew;
use progress::Progress;
use timeline::Timeline;

const REFRESH: Duration = Duration::from_millis(100);

/// What all the callers of a run share.
pub struct Scene {
    pub load: Load,
    pub script: Arc<Script>,
    pub halt: Halt,
    pub checks: Mutex<Checks>,
}

/// The warm-up, or the measurement. Each begins and ends with nothing in flight.
#[derive(Clone, Copy)]
pub struct Phase {
    start: Instant,
    duration: Duration,
    /// How long requests may still be sent after its end, if they were due before.
    catch_up: Duration,
}

pub struct Measurement {
    pub elapsed: Duration,
    pub totals: Totals,
    pub seconds: Vec<Second>,
    /// Of each thread.
    pub strains: Vec<Strain>,
}

/// `None` if it was halted before there was any load.
pub async fn run(
    name: &str,
    flags: &LoadFlags,
    script: &Arc<Script>,
    target: &Target,
    halt: &Halt,
) -> Result<Option<Run>> {
    let scene = Arc::new(Scene {
        load: Load::new(flags, script, target)?,
        script: script.clone(),
        halt: halt.clone(),
        checks: Mutex::new(Checks::new(script, !flags.no_check)),
    });
    let mut crew = Crew::start(&scene)?;
    let outcome = measure(name, &scene, &mut crew, target).await;
    crew.dismiss().await;
    outcome
}

async fn measure(name: &str, scene: &Scene, crew: &mut Crew, target: &Target) -> Result<Option<Run>> {
    let (load, progress) = (&scene.load, Progress::new(name));
    let idle = tokio::select! {
        biased;
        _ = scene.halt.wait() => return Ok(None),
        idle = crew.set_up(target) => idle?,
    };
    if !load.warmup.is_zero() {
        play(crew, "warming up", load.warmup, Duration::ZERO, &progress).await?;
    }
    let measurement = play(crew, "measuring", load.duration, Duration::from_secs(1), &progress).await?;
    Ok(Some(Run::new(name, scene, crew.devices(), idle, measurement)))
}

async fn play(
    crew: &mut Crew,
    activity: &'static str,
    duration: Duration,
    catch_up: Duration,
    progress: &Progress,
) -> Result<Measurement> {
    let phase = Phase { start: Instant::now(), duration, catch_up };
    let (recorders, mut timeline) = (crew.recorders(phase), Timeline::default());
    progress.begin(activity, duration);
    let follow = async {
        loop {
            tokio::time::sleep(REFRESH).await;
            let elapsed = phase.start.elapsed();
            timeline.advance(&recorders, elapsed);
            progress.show(elapsed, &recorders, timeline.latest());
        }
    };
    let (end, strains) = tokio::select! {
        played = crew.play(phase, &recorders) => played?,
        never = follow => never,
    };
    let elapsed = end.saturating_duration_since(phase.start);
    let seconds = timeline.finish(&recorders, elapsed);
    Ok(Measurement { elapsed, seconds, totals: Totals::of(&recorders), strains })
}

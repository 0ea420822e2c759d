//! How hard one of the tester's threads has to work. Processor time cannot tell, since a thread that
//! polls for an answer uses all of it.

use std::time::{Duration, Instant};

use telegpu_client::time_watched;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

const PERIOD: Duration = Duration::from_millis(10);
/// Waking later than this means that the thread could not run.
const PAUSE: Duration = Duration::from_millis(50);
/// A turn of the runtime in which it only polls takes less than this for each connection, and for itself.
const EMPTY_TURN: Duration = Duration::from_micros(3);
/// Polling for more connections than this is a load of its own.
const MOST_POLLING: usize = 32;

/// The shares of the time in which a thread had work, and in which it could not run.
#[derive(Clone, Copy, Default)]
pub struct ThreadUsage {
    pub busy: f64,
    pub paused: f64,
}

pub async fn watch(connections: usize, mut stopped: oneshot::Receiver<()>) -> ThreadUsage {
    let start = Instant::now();
    let metrics = Handle::current().metrics();
    let busy_before = metrics.worker_total_busy_duration(0);
    let watched_at_start = time_watched();
    let mut turns = 0_u32;
    let mut working_turns = 0_u32;
    let mut paused = Duration::ZERO;
    loop {
        let asleep = Instant::now();
        let is_over = tokio::time::timeout(PERIOD, &mut stopped).await.is_ok();
        paused +=
            Some(asleep.elapsed().saturating_sub(PERIOD)).filter(|&late| late > PAUSE).unwrap_or_default();
        if is_over {
            break;
        }
        let turn = Instant::now();
        let watched_before = time_watched();
        tokio::task::yield_now().await;
        let work = turn.elapsed().saturating_sub(time_watched() - watched_before);
        turns += 1;
        working_turns += u32::from(work > EMPTY_TURN * (connections.min(MOST_POLLING) as u32 + 1));
    }
    let elapsed = start.elapsed().max(PERIOD);
    let in_tasks = metrics.worker_total_busy_duration(0).saturating_sub(busy_before);
    let in_tasks = in_tasks.saturating_sub(time_watched() - watched_at_start).div_duration_f64(elapsed);
    // Other polling counts as time in tasks, and a thread that has just woken has a slow turn. Only work gives both.
    let busy = in_tasks.min(f64::from(working_turns) / f64::from(turns.max(1)));
    ThreadUsage { busy, paused: paused.div_duration_f64(elapsed) }
}

//! Sends a long plan's runs segment by segment, each in a turn of its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use telegpu_graph::Result;
use telegpu_ipc::messages::{LaunchId, Request, Run, ToWorker};
use telegpu_shm::Payer;
use tokio::sync::Semaphore;

use super::{Caller, Launch, Scheduler, Sent};
use crate::supervisor::{KnownPlan, Link};

/// Each open run holds its scratch, so a user's further runs wait. With two, one long run does not hold up all others.
const OPEN_RUNS_PER_USER: usize = 2;

/// Tells the worker, if it is dropped before the last segment, to let go of the run's memory.
pub(super) struct Unfinished<'a> {
    pub link: &'a Link,
    pub launch: Option<LaunchId>,
}

impl Scheduler {
    /// Returns the estimated time of the longest segment.
    pub(super) async fn send_segments(
        &self,
        launch: &Launch,
        plan: &KnownPlan,
        caller: &Caller,
        sent: &mut Sent,
    ) -> Result<Duration> {
        let segments = &plan.summary.segments;
        let places = self.places_of(caller.user.payer());
        let mut left = launch.times;
        while left > 0 {
            // The previous run may still be under way, so that the device does not wait between the two.
            while sent.slices.len() > segments.len() {
                sent.wait_for_slice().await?;
            }
            caller.until_present(&launch.tensors()).await?;
            let _alone = plan.open_run.lock().await;
            let _place = places.acquire().await;
            // State that is to be spared must never be left half written.
            let _unbroken =
                if launch.program.flag().is_some() { Some(caller.unbroken.lock().await) } else { None };
            if caller.is_present() {
                self.send_run(launch, segments, caller, sent).await;
                left -= 1;
            }
        }
        Ok(segments.iter().copied().max().unwrap_or_default())
    }

    pub(super) fn places_of(&self, payer: Payer) -> Arc<Semaphore> {
        self.open_runs
            .lock()
            .entry(payer)
            .or_insert_with(|| Semaphore::new(OPEN_RUNS_PER_USER).into())
            .clone()
    }

    /// A run that has begun goes on while its client is away, since it holds memory and keeps others waiting.
    async fn send_run(&self, launch: &Launch, segments: &[Duration], caller: &Caller, sent: &mut Sent) {
        let mut unfinished = Unfinished { link: &self.link, launch: None };
        let start = Instant::now();
        for (segment, &estimate) in (0..).zip(segments) {
            let turn = self.launches.turn(&caller.user, estimate).await.shared_by(&caller.shares);
            if segment == 0 {
                self.queue_seconds.record(start.elapsed());
            }
            let run = Run { launch: *unfinished.launch.insert(launch.define()), segment, times: 1, estimate };
            sent.slices.push_back((1, self.link.request(caller.user.payer(), Request::Run(run), turn)));
            caller.note_sent();
        }
        unfinished.launch = None;
    }
}

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        if let Some(launch) = self.launch {
            self.link.tell(&ToWorker::AbandonRun(launch));
        }
    }
}

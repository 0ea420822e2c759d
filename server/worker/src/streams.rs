//! The stream pool, and the work that is on its streams.

use std::any::Any;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use telegpu_compute::plan::Plan;
use telegpu_compute::{Backend, BadIndex, Finished, Work};
use telegpu_graph::{Error, Quoted, Result};

use crate::messages::StreamCounters;

/// A request on the device. Only its stream's queue holds it, so a [`JobRef`] lapses when it ends.
pub struct Job<B: Backend> {
    purpose: Purpose,
    fence: B::Fence,
    /// The buffers and the instance that the work uses.
    _in_use: Box<dyn Any>,
}

/// Who hears when a job ends.
pub enum Purpose {
    Copy(u64),
    Run(u64, Arc<Plan>),
    Setup,
}

pub type JobRef<B> = Weak<Job<B>>;

/// A request, with its device time or its failure.
type Ended = (u64, Result<Duration>);

struct Lane<B: Backend> {
    stream: B::Stream,
    jobs: VecDeque<Rc<Job<B>>>,
}

pub struct StreamPool<B: Backend> {
    lanes: Vec<Lane<B>>,
    counters: StreamCounters,
}

/// The right to put one request on a stream.
pub struct Loan(usize);

impl<B: Backend> StreamPool<B> {
    pub fn new(limit: usize) -> Self {
        Self {
            lanes: Vec::new(),
            counters: StreamCounters { limit: limit as u64, ..StreamCounters::default() },
        }
    }

    /// A stream for work that must follow `after`, if one is free. Work that follows a stream's last
    /// job takes over that stream, since it could not start any sooner on another.
    pub fn lend(&mut self, backend: &B, after: &[JobRef<B>]) -> Result<Option<Loan>> {
        let is_awaited = |job: &Rc<Job<B>>| after.iter().any(|earlier| earlier.as_ptr() == Rc::as_ptr(job));
        let taken_over = self.lanes.iter().position(|lane| lane.jobs.back().is_some_and(is_awaited));
        let mut lane = taken_over.or_else(|| self.lanes.iter().position(|lane| lane.jobs.is_empty()));
        if lane.is_none() && (self.lanes.len() as u64) < self.counters.limit {
            lane = Some(self.lanes.len());
            self.lanes.push(Lane { stream: backend.stream()?, jobs: VecDeque::new() });
        }
        Ok(lane.map(Loan))
    }

    pub fn start(
        &mut self,
        backend: &B,
        loan: Loan,
        purpose: Purpose,
        after: &[JobRef<B>],
        work: Work<'_, B>,
        in_use: impl Any,
    ) -> Result<JobRef<B>> {
        let lane = &mut self.lanes[loan.0];
        let is_elsewhere = |job: &Rc<Job<B>>| !lane.jobs.iter().rev().any(|queued| Rc::ptr_eq(queued, job));
        let elsewhere: Vec<_> = after.iter().filter_map(Weak::upgrade).filter(is_elsewhere).collect();
        let fences: Vec<_> = elsewhere.iter().map(|job| &job.fence).collect();
        let job = Rc::new(Job {
            purpose,
            fence: backend.enqueue(&lane.stream, &fences, work)?,
            _in_use: Box::new(in_use),
        });
        let reference = Rc::downgrade(&job);
        lane.jobs.push_back(job);
        self.counters.loans += 1;
        Ok(reference)
    }

    /// Ends the jobs that have finished, and gives the request and outcome of each that has one.
    pub fn reap(&mut self, backend: &B) -> Result<Vec<Option<Ended>>> {
        let mut finished = Vec::new();
        for lane in &mut self.lanes {
            while let Some(job) = lane.jobs.front()
                && let Some(Finished { device_time, bad_index }) = backend.poll(&job.fence)?
            {
                finished.push(match (&job.purpose, bad_index) {
                    (Purpose::Run(request, plan), Some(BadIndex { check, index })) => {
                        let (node, extent) = plan.checks.get(check).cloned().unwrap_or_default();
                        Some((
                            *request,
                            Err(Error::index_out_of_range(index, extent)
                                .within(format_args!("node {}", Quoted(&node)))),
                        ))
                    }
                    (Purpose::Run(request, _) | Purpose::Copy(request), _) => {
                        Some((*request, Ok(device_time)))
                    }
                    (Purpose::Setup, _) => None,
                });
                lane.jobs.pop_front();
            }
        }
        Ok(finished)
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.jobs.is_empty())
    }

    pub fn count_wait(&mut self) {
        self.counters.waits += 1;
    }

    pub fn counters(&self) -> StreamCounters {
        let busy = self.lanes.iter().filter(|lane| !lane.jobs.is_empty()).count() as u64;
        StreamCounters { created: self.lanes.len() as u64, busy, ..self.counters }
    }
}

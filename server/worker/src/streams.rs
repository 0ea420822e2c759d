//! The stream pool, and the work that is on its streams.

use std::any::Any;
use std::cell::OnceCell;
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use telegpu_compiler::{Backend, BadIndex, Finished, Work};
use telegpu_graph::{Error, Quoted, Result};
use telegpu_ipc::messages::{LONG_RUN, Outcome, Run, StreamCounters};
use telegpu_shm::Payer;

use crate::loading::Loaded;
use crate::meter::Meter;
use crate::verdict::Verdict;

/// A request on the device. Only its stream's queue holds it, so a [`JobRef`] lapses when it ends.
pub struct Job<B: Backend> {
    purpose: Purpose<B>,
    payer: Payer,
    /// How long the worker took to get it started.
    preparation: Duration,
    /// Whether it shares the device with another user's long run, so that its own time is not known.
    is_crowded: bool,
    fence: B::Fence,
    /// The jobs that it waits for.
    after: Vec<JobRef<B>>,
    /// When it was first seen with nothing left to wait for.
    ready: OnceCell<Instant>,
    /// The buffers and the instance that the work uses.
    _in_use: Box<dyn Any>,
}

/// Who hears when a job ends.
pub enum Purpose<B: Backend> {
    Copy(u64, Option<Rc<Verdict>>),
    Run(u64, Runs<B>),
    Setup,
}

/// Runs of one segment.
pub struct Runs<B: Backend> {
    pub loaded: Rc<Loaded<B>>,
    pub run: Run,
    pub verdict: Option<Rc<Verdict>>,
    pub is_cache_hit: bool,
}

pub type JobRef<B> = Weak<Job<B>>;

/// A request, and how it went.
type Ended = (u64, Result<Outcome>);

/// How far above its estimate a run may be billed when it could not be timed alone.
const CROWDED_ESTIMATES: u32 = 2;
/// How long after another user's run the device's clock may still show it.
const AFTER_EFFECT: Duration = Duration::from_millis(200);
/// A job is overdue once it has been ready for this much longer than it should take.
const PATIENCE: Duration = Duration::from_micros(100);

impl<B: Backend> Job<B> {
    /// Returns whether a copy of the payer's should let this job pass, which must be the first on its stream.
    fn is_overdue_for(&self, payer: Payer) -> bool {
        // A run that follows a copy needs the copy engine for its start. A user's own runs are meant to overlap their copies.
        let expected = match &self.purpose {
            Purpose::Copy(..) => Duration::ZERO,
            Purpose::Run(_, runs) if self.payer != payer => CROWDED_ESTIMATES * runs.run.estimate,
            _ => return false,
        };
        self.after.iter().all(|earlier| earlier.strong_count() == 0)
            && self.ready.get_or_init(Instant::now).elapsed() >= PATIENCE + expected
    }
}

impl<B: Backend> Purpose<B> {
    fn verdict(&self) -> Option<&Verdict> {
        match self {
            Purpose::Copy(_, verdict) | Purpose::Run(_, Runs { verdict, .. }) => verdict.as_deref(),
            Purpose::Setup => None,
        }
    }

    fn explain(&self, BadIndex { check, index }: BadIndex) -> Error {
        let checks = if let Purpose::Run(_, runs) = self { &runs.loaded.plan.checks[..] } else { &[] };
        match checks.get(check) {
            Some((node, check)) => check.error(index).within(format_args!("node {}", Quoted(node))),
            None => Error::internal("the device reported a check that the plan lacks"),
        }
    }

    fn is_run(&self) -> bool {
        matches!(self, Purpose::Run(..))
    }

    fn is_copy(&self) -> bool {
        matches!(self, Purpose::Copy(..))
    }

    fn is_long_run(&self) -> bool {
        matches!(self, Purpose::Run(_, runs) if runs.run.estimate > LONG_RUN)
    }
}

/// Work that waits for a stream.
pub struct Order<B: Backend> {
    pub purpose: Purpose<B>,
    pub payer: Payer,
    pub preparation: Duration,
    pub after: Vec<JobRef<B>>,
}

struct Lane<B: Backend> {
    stream: B::Stream,
    jobs: VecDeque<Rc<Job<B>>>,
}

impl<B: Backend> Lane<B> {
    fn pop_finished(&mut self, backend: &B) -> Result<Option<(Rc<Job<B>>, Finished)>> {
        let is_free_to_end = |job: &&Rc<Job<B>>| !job.purpose.verdict().is_some_and(Verdict::awaits_a_source);
        let Some(job) = self.jobs.front().filter(is_free_to_end) else { return Ok(None) };
        let Some(finished) = backend.poll(&job.fence)? else { return Ok(None) };
        Ok(self.jobs.pop_front().map(|job| (job, finished)))
    }
}

pub struct StreamPool<B: Backend> {
    lanes: Vec<Lane<B>>,
    /// The lane that was polled last.
    polled: usize,
    counters: StreamCounters,
    meter: Meter,
    /// Whose run was the latest, and when one last followed another user's.
    latest_payer: Option<Payer>,
    latest_change: Option<Instant>,
    /// Whether the runs on the device may be of several users. While they are not, no launch has to look through them.
    is_mixed: bool,
}

/// The right to put one request on a stream.
pub struct Loan(usize);

impl<B: Backend> StreamPool<B> {
    pub fn new(limit: usize) -> Self {
        Self {
            lanes: Vec::new(),
            polled: 0,
            meter: Meter::default(),
            latest_payer: None,
            latest_change: None,
            is_mixed: false,
            counters: StreamCounters { limit: limit as u64, ..StreamCounters::default() },
        }
    }

    fn jobs(&self) -> impl Iterator<Item = &Rc<Job<B>>> {
        self.lanes.iter().flat_map(|lane| &lane.jobs)
    }

    /// Whether there is work, of that payer or of any, that is worth pausing the whole worker for.
    pub fn has_short_jobs(&self, payer: Option<Payer>) -> bool {
        self.jobs().any(|job| payer.is_none_or(|payer| job.payer == payer) && !job.purpose.is_long_run())
    }

    pub fn has_long_runs(&self) -> bool {
        self.meter.has_long_runs()
    }

    /// Whether no other user has run anything for that long, and no long run is on the device.
    pub fn is_left_to(&self, payer: Payer, time: Duration) -> bool {
        self.latest_payer == Some(payer)
            && self.latest_change.is_none_or(|change| change.elapsed() >= time)
            && !self.has_long_runs()
    }

    /// Makes a run wait for other users' runs, so that its events time it alone. A user with a long run is not waited for.
    pub fn take_turns(&self, order: &mut Order<B>) {
        let has_other_users = self.is_mixed || self.latest_payer != Some(order.payer);
        if has_other_users && order.purpose.is_run() {
            let unhurried = Vec::from_iter(self.long_runs_beside(order.payer).map(|job| job.payer));
            let is_awaited = |job: &&Rc<Job<B>>| {
                job.payer != order.payer && job.purpose.is_run() && !unhurried.contains(&job.payer)
            };
            let latest = self.lanes.iter().filter_map(|lane| lane.jobs.iter().rfind(is_awaited));
            order.after.extend(latest.map(Rc::downgrade));
        }
    }

    /// Makes a copy wait for the jobs that are overdue. A copy engine stays with one stream for as long as that has work, so a
    /// flood on one would starve the others.
    pub fn let_overdue_jobs_pass(&self, order: &mut Order<B>) {
        // The device may hold a copy up behind a long run, and then no other should wait for it.
        if order.purpose.is_copy() && !self.has_long_runs() {
            let firsts = self.lanes.iter().filter_map(|lane| lane.jobs.front());
            order.after.extend(firsts.filter(|job| job.is_overdue_for(order.payer)).map(Rc::downgrade));
        }
    }

    fn long_runs_beside(&self, payer: Payer) -> impl Iterator<Item = &Rc<Job<B>>> {
        self.jobs().filter(move |job| job.payer != payer && job.purpose.is_long_run())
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
        Order { purpose, payer, preparation, after }: Order<B>,
        work: Work<'_, B>,
        in_use: impl Any,
    ) -> Result<JobRef<B>> {
        let is_crowded = self.has_long_runs() && self.long_runs_beside(payer).next().is_some();
        let now = Instant::now();
        let lane = &mut self.lanes[loan.0];
        let is_elsewhere = |job: &Rc<Job<B>>| !lane.jobs.iter().rev().any(|queued| Rc::ptr_eq(queued, job));
        let elsewhere: Vec<_> = after.iter().filter_map(Weak::upgrade).filter(is_elsewhere).collect();
        let fences: Vec<_> = elsewhere.iter().map(|job| &job.fence).collect();
        let job = Rc::new(Job {
            after,
            ready: OnceCell::new(),
            purpose,
            payer,
            preparation,
            is_crowded,
            fence: backend.enqueue(&lane.stream, &fences, work)?,
            _in_use: Box::new(in_use),
        });
        if job.purpose.is_run() {
            self.is_mixed &= self.meter.has_runs();
            self.meter.start(now, job.purpose.is_long_run());
            if self.latest_payer.replace(payer).is_some_and(|latest| latest != payer) {
                self.latest_change = Some(now);
                self.is_mixed = true;
            }
        }
        let reference = Rc::downgrade(&job);
        lane.jobs.push_back(job);
        self.counters.loans += 1;
        Ok(reference)
    }

    /// Ends jobs that have finished, and gives the request and outcome of each that has one.
    ///
    /// Polling a stream can take as long as a launch. So this stops at the first stream that has news, or after
    /// which the worker `has_other_work`, and goes on from there the next time.
    pub fn reap(&mut self, backend: &B, has_other_work: impl Fn() -> bool) -> Result<Vec<Option<Ended>>> {
        let mut finished = Vec::new();
        for lane in (self.polled + 1..self.lanes.len()).chain(0..self.lanes.len().min(self.polled + 1)) {
            if self.lanes[lane].jobs.is_empty() {
                continue;
            }
            self.polled = lane;
            while let Some((job, news)) = self.lanes[lane].pop_finished(backend)? {
                finished.push(self.end(&job, news));
            }
            if !finished.is_empty() || has_other_work() {
                break;
            }
        }
        Ok(finished)
    }

    fn end(&mut self, job: &Job<B>, Finished { device_time, bad_index }: Finished) -> Option<Ended> {
        let own_time = match &job.purpose {
            Purpose::Run(_, runs) => self.own_time(runs, job.is_crowded, device_time),
            _ => device_time,
        };
        let own_failure = bad_index.map(|bad_index| job.purpose.explain(bad_index));
        let outcome = match job.purpose.verdict().and_then(|verdict| verdict.end_job(own_failure)) {
            Some(failure) => Err(failure.clone()),
            None => Ok(Outcome {
                device_time,
                bill: own_time.max(job.preparation),
                is_cache_hit: matches!(&job.purpose, Purpose::Run(_, runs) if runs.is_cache_hit),
                ..Outcome::default()
            }),
        };
        match job.purpose {
            Purpose::Run(request, _) | Purpose::Copy(request, _) => Some((request, outcome)),
            Purpose::Setup => None,
        }
    }

    /// Notes the end of these runs, and returns the part of their time that their user pays for.
    fn own_time(
        &mut self,
        Runs { loaded, run, .. }: &Runs<B>,
        is_crowded: bool,
        device_time: Duration,
    ) -> Duration {
        loaded.device_time.set(loaded.device_time.get() + device_time);
        let now = Instant::now();
        let time = if is_crowded { device_time.min(CROWDED_ESTIMATES * run.estimate) } else { device_time };
        let metered = self.meter.finish(now, run.estimate > LONG_RUN, time);
        let pace = &loaded.segments[run.segment as usize].pace;
        let each = device_time / run.times;
        if is_crowded || self.latest_change.is_some_and(|change| now - change <= AFTER_EFFECT) {
            return metered.mul_f64(pace.own_share(each));
        }
        pace.note_alone(each);
        metered
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.iter().all(|lane| lane.jobs.is_empty())
    }

    /// Counts the jobs that have been started.
    pub fn loans(&self) -> u64 {
        self.counters.loans
    }

    pub fn count_wait(&mut self) {
        self.counters.waits += 1;
    }

    pub fn counters(&self) -> StreamCounters {
        let busy = self.lanes.iter().filter(|lane| !lane.jobs.is_empty()).count() as u64;
        StreamCounters { created: self.lanes.len() as u64, busy, ..self.counters }
    }
}

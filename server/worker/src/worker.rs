//! The worker's state, and how it starts work and reports its end.

use std::any::Any;
use std::rc::Rc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use telegpu_compiler::{Backend, Ledger, Work};
use telegpu_graph::{Error, Result};
use telegpu_ipc::messages::{FromWorker, LaunchId, Outcome, Settings, ToWorker};
use telegpu_ipc::{Mailbox, SPIN_WHILE_BUSY};
use telegpu_shm::{Channel, Tally};

use crate::cache::PlanCache;
use crate::graphs::Graphs;
use crate::host::HostMemory;
use crate::instances::{OpenInspection, OpenRun};
use crate::planning::Planner;
use crate::prepared::Prepared;
use crate::repeats::Repeats;
use crate::streams::{Job, JobRef, Order, Purpose, StreamPool};
use crate::tensors::Tensors;
use crate::verdict::Settling;

pub type Front = Mailbox<FromWorker, ToWorker>;

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(1);

pub struct Worker<B: Backend> {
    pub(crate) streams: StreamPool<B>,
    pub(crate) tensors: Tensors<B>,
    pub(crate) graphs: Graphs,
    pub(crate) planner: Planner<B>,
    pub(crate) launches: HashMap<LaunchId, Rc<Prepared>>,
    pub(crate) open_runs: HashMap<LaunchId, OpenRun<B>>,
    pub(crate) open_inspections: HashMap<LaunchId, OpenInspection<B>>,
    pub(crate) settling: Vec<Settling>,
    pub(crate) cache: PlanCache<B>,
    pub(crate) ledger: Ledger,
    pub(crate) host: HostMemory<B>,
    pub(crate) repeats: Repeats<Job<B>>,
    pub(crate) backend: B,
    pub(crate) front: Front,
    /// When the worker took up the request at hand.
    pub(crate) request_start: Instant,
    spin: Duration,
    pub(crate) trim_after: Duration,
}

impl<B: Backend> Worker<B> {
    pub fn new(
        backend: B,
        host: HostMemory<B>,
        device_bytes: u64,
        front: Front,
        tally: Tally,
        settings: &Settings,
    ) -> Self {
        Self {
            streams: StreamPool::new(settings.streams),
            tensors: Tensors::new(),
            graphs: Graphs::new(settings.max_steps),
            planner: Planner::new(&backend, settings.cache),
            launches: HashMap::default(),
            open_runs: HashMap::default(),
            open_inspections: HashMap::default(),
            settling: Vec::new(),
            cache: PlanCache::new(settings.cache, settings.server),
            ledger: Ledger::new(
                settings.memory_cap.unwrap_or(u64::MAX).min(device_bytes),
                Some((tally, settings.row)),
            ),
            request_start: Instant::now(),
            host,
            repeats: Repeats::new(),
            backend,
            front,
            spin: settings.spin,
            trim_after: settings.trim_after,
        }
    }

    /// How long to sleep before looking at the device again: not at all at first, then a small
    /// share of the wait so far.
    pub(crate) fn nap(&self, since: Instant) -> Option<Duration> {
        let waited = since.elapsed();
        let spin = if self.streams.is_idle() { self.spin } else { self.spin * SPIN_WHILE_BUSY };
        (waited >= spin).then(|| (waited / 32).clamp(SHORTEST_NAP, LONGEST_NAP))
    }

    /// Puts work on a stream, first waiting for one if all are lent out.
    pub(crate) fn start(
        &mut self,
        purpose: Purpose<B>,
        after: Vec<JobRef<B>>,
        work: Work<'_, B>,
        in_use: impl Any,
    ) -> Result<JobRef<B>> {
        let mut order =
            Order { purpose, payer: self.ledger.payer, preparation: self.request_start.elapsed(), after };
        self.streams.take_turns(&mut order);
        self.streams.let_overdue_jobs_pass(&mut order);
        loop {
            if let Some(loan) = self.streams.lend(&self.backend, &order.after)? {
                return self.streams.start(&self.backend, loan, order, work, in_use);
            }
            self.streams.count_wait();
            self.wait_for_a_job()?;
        }
    }

    pub(crate) fn wait_for_a_job(&mut self) -> Result<()> {
        let since = Instant::now();
        while !self.reap(|_| false)? {
            if let Some(nap) = self.nap(since) {
                std::thread::sleep(nap);
            }
        }
        Ok(())
    }

    /// Reports jobs that have finished, and says whether there were any. It may overlook some if there is other work.
    pub(crate) fn reap(&mut self, has_other_work: impl Fn(&Channel) -> bool) -> Result<bool> {
        let finished = self.streams.reap(&self.backend, || has_other_work(&self.front.channel))?;
        if finished.is_empty() {
            return Ok(false);
        }
        for (id, outcome) in finished.into_iter().flatten() {
            self.reply(id, outcome)?;
        }
        self.answer_settled()?;
        self.flush().map(|()| true)
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.front.channel.flush().map(drop).map_err(Error::internal)
    }

    /// Queues the answer to a request, and to those that were merged with it.
    pub(crate) fn reply(&mut self, id: u64, mut outcome: Result<Outcome>) -> Result<()> {
        let followers = self.repeats.followers_of(id);
        if let Ok(outcome) = &mut outcome
            && !followers.is_empty()
        {
            let count = followers.len() as u32 + 1;
            outcome.device_time /= count;
            outcome.bill /= count;
        }
        for follower in followers {
            self.front.answer(follower, outcome.clone()).map_err(Error::internal)?;
        }
        self.front.answer(id, outcome).map_err(Error::internal)
    }
}

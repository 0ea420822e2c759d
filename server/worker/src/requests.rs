//! The worker's loop, and what it does with each of the front's messages.

use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use telegpu_compiler::Backend;
use telegpu_graph::{Error, Reason, Result, TensorSpec, refuse};
use telegpu_ipc::messages::{Detail, FromWorker, Outcome, Report, Request, TensorId, ToWorker, Transfer};
use telegpu_shm::{Channel, Payer};

use crate::disposal;
use crate::prepared::Prepared;
use crate::worker::Worker;

/// At most this many messages are taken between two looks at the device, so that neither side starves.
const MESSAGES_PER_ROUND: usize = 32;

impl<B: Backend> Worker<B> {
    /// Returns when the front has gone, or the device is beyond use.
    pub fn serve(mut self) -> io::Result<()> {
        self.front
            .send(&FromWorker::Started(self.memory().map(|memory| (self.backend.describe(), memory))))?;
        let mut last_activity = Instant::now();
        let mut last_use = None;
        loop {
            let mut was_active = false;
            let mut was_used = false;
            // Starting work takes microseconds. So a round starts little, and callers whose work has ended hear first.
            let started_jobs = self.streams.loans();
            for _ in 0..MESSAGES_PER_ROUND {
                let Some(message) = self.front.receive()? else { break };
                // Being watched is not being used, or a dashboard would keep the pool full.
                was_used |= !matches!(message, ToWorker::Request(.., Request::Report));
                self.handle(message).map_err(|fatal| self.die(fatal))?;
                was_active = true;
                if self.streams.loans() != started_jobs {
                    break;
                }
            }
            was_active |= self.reap(Channel::has_unread).map_err(|fatal| self.die(fatal))?;
            was_active |= self.start_repeats(false).map_err(|fatal| self.die(fatal))?;
            was_active |= self.report_plans().map_err(|fatal| self.die(fatal))?;
            was_active |= disposal::free_some();
            was_active |=
                self.host.has_retired() && !self.streams.has_long_runs() && self.host.unpin_a_piece();
            if was_active {
                last_activity = Instant::now();
                if was_used {
                    last_use = Some(last_activity);
                }
            } else if last_use
                .take_if(|last_use| self.streams.is_idle() && last_use.elapsed() >= self.trim_after)
                .is_some()
            {
                self.backend.trim().map_err(|fatal| self.die(fatal))?;
            } else if let Some(nap) = self.nap(last_activity) {
                let until_trim = last_use.map_or(Duration::from_secs(3600), |last_use| {
                    self.trim_after.saturating_sub(last_use.elapsed())
                });
                let is_idle = self.streams.is_idle() && !self.planner.is_busy();
                self.front.channel.sleep(if is_idle { until_trim } else { nap })?;
            } else {
                std::hint::spin_loop();
            }
        }
    }

    fn die(&mut self, cause: Error) -> io::Error {
        self.front.send(&FromWorker::Dying(cause.clone())).err().unwrap_or_else(|| io::Error::other(cause))
    }

    /// An error here is fatal. A request's own failure goes into its reply.
    fn handle(&mut self, message: ToWorker) -> Result<()> {
        if let ToWorker::Request(id, payer, Request::Run(run)) = &message
            && self.repeats.hold(*id, *payer, *run)
        {
            return Ok(());
        }
        while self.start_repeats(true)? {}
        match message {
            ToWorker::Request(id, payer, request) => {
                self.take_up(payer);
                return self.answer(id, request);
            }
            ToWorker::DefineGraph(id, piece) => self.graphs.by_id.entry(id).or_default().add(piece),
            ToWorker::DefineLaunch(id, definition) => {
                drop(self.launches.insert(id, Rc::new(Prepared::new(*definition))))
            }
            ToWorker::ForgetLaunch(id) => drop(self.launches.remove(&id)),
            ToWorker::AbandonRun(id) => self.abandon(id),
            ToWorker::ForgetGraph(id) => {
                self.graphs.forget(id);
                self.planner.forget(id);
                self.cache.forget(id);
            }
            ToWorker::EvictPlansOf(id) => self.cache.forget(id),
            ToWorker::ForgetRegion(id) => self.host.forget(id),
            ToWorker::Free(id) => self.tensors.free(id),
            ToWorker::Poison(id, cause) => self.tensors.poison(id, cause),
            ToWorker::Start(_) => refuse!(Internal, "the worker was started twice"),
        }
        Ok(())
    }

    /// Tells the front of the plans that have gone, and of one that has been made. Says whether there was such a one.
    fn report_plans(&mut self) -> Result<bool> {
        let made = self.planner.poll(&self.backend);
        let dropped = self.planner.take_dropped();
        if !dropped.is_empty() {
            self.front.send(&FromWorker::PlansDropped(dropped)).map_err(Error::internal)?;
        }
        let Some((request, outcome)) = made else { return Ok(false) };
        if let Err(error) = &outcome {
            self.check_context(error)?;
        }
        self.reply(request, outcome)?;
        self.flush().map(|()| true)
    }

    fn take_up(&mut self, payer: Payer) {
        self.ledger.payer = payer;
        self.request_start = Instant::now();
    }

    /// Starts one batch of held repeats, and says whether there was one.
    fn start_repeats(&mut self, even_if_early: bool) -> Result<bool> {
        let Some(batch) = self.repeats.take(even_if_early) else { return Ok(false) };
        self.take_up(batch.payer);
        // Each of them is served from the cache, though only one looks into it.
        self.cache.counters.hits += u64::from(batch.count - 1);
        let launch = self.prepared(batch.run.launch)?;
        match self.launch(batch.request, &launch, batch.run) {
            Ok(job) => self.repeats.extend(&batch, job.unwrap_or_default()),
            Err(error) => self.refuse(batch.request, &Request::Run(batch.run), error)?,
        }
        Ok(true)
    }

    fn answer(&mut self, id: u64, request: Request) -> Result<()> {
        let started = match &request {
            Request::Allocate(tensor, spec) => self.create(id, *tensor, spec),
            Request::AdoptRegion(region, identity) => {
                self.adopt(*region, *identity).and_then(|()| self.tell(id, Detail::None))
            }
            Request::PinNextPiece(region) => {
                self.host.pin_next_piece(&self.backend, *region).and_then(|()| self.tell(id, Detail::None))
            }
            Request::Write(transfer) => self.copy(id, transfer, true),
            Request::Read(transfer) => self.copy(id, transfer, false),
            Request::Plan(definition) => {
                self.plan_ahead(id, definition).and_then(|answer| self.tell_if_known(id, answer))
            }
            Request::PlanEdit(update) => {
                self.plan_edit(id, update).and_then(|answer| self.tell_if_known(id, answer))
            }
            Request::Settle(launch) => {
                let launch = self.prepared(*launch)?;
                self.settle(id, &launch)
            }
            Request::Run(run) if run.segment > 0 => self.go_on(id, *run),
            Request::Run(run) => {
                let launch = self.prepared(run.launch)?;
                let job = self.launch(id, &launch, *run);
                job.map(|job| self.repeats.begin(self.ledger.payer, launch, *run, job))
            }
            Request::Instantiate(launch) => {
                let launch = self.prepared(*launch)?;
                self.instantiate_ahead(&launch).and_then(|()| self.tell(id, Detail::None))
            }
            Request::Inspect { launch, segment, profiles } => self
                .inspect(*launch, *segment as usize, *profiles)
                .and_then(|running| self.tell(id, Detail::Running(running))),
            Request::Edit(update) => {
                let edited = self.edit(update);
                self.tell(id, Detail::Edited(edited))
            }
            Request::LoadKernel(kernel, image) => self
                .backend
                .load_kernel(*kernel, image, &|bytes, purpose| self.charge_overhead(bytes, purpose))
                .and_then(|()| self.tell(id, Detail::None)),
            Request::EvictPlans => {
                while self.cache.evict_oldest_of(self.ledger.payer) {}
                self.tell(id, Detail::None)
            }
            Request::Trim => {
                while disposal::free_some() {}
                self.backend.trim().and_then(|()| self.tell(id, Detail::None))
            }
            Request::CatchUp => self.tell(id, Detail::None),
            Request::Report => self.report(id),
        };
        started.or_else(|error| self.refuse(id, &request, error))
    }

    /// Fails if the error has ruined the device's context, which then fails every call.
    fn check_context(&self, error: &Error) -> Result<()> {
        if matches!(error.reason(), Reason::DeviceFault | Reason::InvalidKernel) {
            self.backend.memory().map_err(|_| error.clone())?;
        }
        Ok(())
    }

    fn refuse(&mut self, id: u64, request: &Request, error: Error) -> Result<()> {
        self.check_context(&error)?;
        let written = match request {
            Request::Allocate(tensor, _) | Request::Write(Transfer { tensor, .. }) => vec![*tensor],
            // A run that breaks off may have written a part of the state that it would have spared.
            Request::Run(run) if run.segment > 0 => self.prepared(run.launch)?.writes.clone(),
            Request::Run(run) => self.prepared(run.launch)?.at_stake.clone(),
            _ => Vec::new(),
        };
        for tensor in written {
            self.tensors.poison(tensor, error.clone());
        }
        // Planning a large graph takes as long whether or not its launch is then refused.
        let mut requests = self.repeats.followers_of(id);
        requests.push(id);
        let bill = self.request_start.elapsed() / requests.len() as u32;
        for request in requests {
            self.front.send(&FromWorker::Refused(request, error.clone(), bill)).map_err(Error::internal)?;
        }
        Ok(())
    }

    fn create(&mut self, id: u64, tensor: TensorId, spec: &TensorSpec) -> Result<()> {
        let buffer = self.allocate(&[spec.bytes()], || format!("a {spec} tensor"))?.remove(0);
        self.tensors.insert(tensor, spec.clone(), buffer);
        self.reply(id, Ok(Outcome::default()))?;
        self.flush()
    }

    fn report(&mut self, id: u64) -> Result<()> {
        let report = Report {
            memory: self.memory()?,
            bytes_in_use: self.ledger.used(),
            tensors: self.tensors.count(),
            tensor_bytes: self.tensors.bytes(),
            has_long_runs: self.streams.has_long_runs(),
            graphs: self.graphs.by_id.len() as u64,
            cache: self.cache.report(),
            streams: self.streams.counters(),
        };
        self.tell(id, Detail::Report(Box::new(report)))
    }

    /// Without an answer, a planning thread has taken the request over.
    fn tell_if_known(&mut self, id: u64, answer: Option<Detail>) -> Result<()> {
        answer.map_or(Ok(()), |detail| self.tell(id, detail))
    }

    fn tell(&mut self, id: u64, detail: Detail) -> Result<()> {
        self.reply(id, Ok(Outcome { detail, bill: self.request_start.elapsed(), ..Outcome::default() }))?;
        self.flush()
    }
}

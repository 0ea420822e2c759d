//! One client, and the one loop that serves every kind of load.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use telegpu_client::{Call, Error, Reason, Result};
use tokio::task::JoinHandle;
use tokio::time::{sleep, sleep_until};

use super::context::{Phase, RunContext};
use super::plan::Pace;
use super::recorder::{Recorder, Request};
use super::schedule::{Schedule, wait_until};
use crate::check::{self, Check, ResultPlace};
use crate::workloads::{Answer, Reply, Sender, Session};

/// Answers are still awaited for this long after the run was stopped early.
const DRAIN_AFTER_STOP: Duration = Duration::from_secs(1);
/// This pause keeps a closed loop from spinning on an error that comes at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Caller {
    pub number: usize,
    pub token_line: Option<usize>,
    pub session: Arc<Session>,
    pub context: Arc<RunContext>,
    /// Each case has one sender that all slots share, or with `--independent`, one for each slot.
    senders: Vec<Vec<Sender>>,
}

impl Caller {
    /// Sends each request once, so that what can never work is told as such, and not as a million errors.
    pub async fn prepare(
        number: usize,
        token_line: Option<usize>,
        session: Arc<Session>,
        context: Arc<RunContext>,
    ) -> Result<Self> {
        let copies = if context.load.is_independent { context.load.depth } else { 1 };
        let cases = context.script.cases.iter();
        let senders = cases
            .map(|case| (0..copies).map(|_| (case.prepare)(&session)).collect())
            .collect::<Result<_>>()?;
        let caller = Self { number, token_line, session, context, senders };
        for case in 0..caller.senders.len() {
            for slot in 0..copies {
                let answer = caller.send(case, slot).await?;
                if let Some(check) = caller.check(case, answer.results) {
                    let verdict = check
                        .await
                        .map_err(|error| error.within("in a check, which --no-check leaves out"))?;
                    caller.context.checks.lock().record(Ok(verdict));
                }
            }
        }
        Ok(caller)
    }

    pub fn send(&self, case: usize, slot: usize) -> Reply {
        let senders = &self.senders[case];
        senders[slot % senders.len()]().unwrap_or_else(failed)
    }

    fn send_in_time(&self, case: usize, slot: usize) -> Reply {
        let Some(timeout) = self.context.load.timeout else { return self.send(case, slot) };
        let senders = &self.senders[case];
        let sender = senders[slot % senders.len()].clone();
        let mut reply = async move { sender()?.await }.timeout(timeout).boxed();
        // The first poll sends the request, which must not wait until the replies are next looked at.
        match (&mut reply).now_or_never() {
            Some(answer) => Box::pin(std::future::ready(answer)),
            None => reply,
        }
    }

    fn check(&self, case: usize, results: ResultPlace) -> Option<Check> {
        self.context.load.check_every?;
        let started = check::start(results, &self.context.script.cases[case].oracle, self.session.sampler());
        started.unwrap_or_else(|error| Some(failed(error)))
    }

    /// Sends this client's requests of one phase. Gives the time at which it stopped waiting for answers.
    pub async fn run_phase(&self, phase: Phase, recorder: &Mutex<Recorder>) -> Instant {
        let RunContext { load, script, stop, .. } = &*self.context;
        let mut schedule =
            Schedule::new(load.pace, &script.times, self.number, load.topology.clients, load.seed)
                .up_to(phase.requests);
        let mut flight = InFlight::new(self, recorder, phase.start);
        let end = phase.start + phase.duration;
        tokio::select! {
            biased;
            _ = stop.wait() => {}
            () = flight.send_all(&mut schedule, phase) => {}
            () = sleep_until((end + phase.catch_up).into()) => {}
        }
        let scheduled =
            stop.time().map_or(end, |stopped| stopped.min(end)).saturating_duration_since(phase.start);
        let mut deadline = pin!(async {
            tokio::select! {
                () = sleep(load.drain) => {}
                () = stop.wait().then(|stopped| sleep_until((stopped + DRAIN_AFTER_STOP).into())) => {}
            }
        });
        let is_drained = tokio::select! {
            biased;
            () = flight.receive_down_to(0) => true,
            () = &mut deadline => false,
        };
        let finish = Instant::now();
        for request in flight.slots.iter().flatten() {
            recorder.lock().unanswered(request);
        }
        for (due, count) in schedule.backlog(scheduled) {
            recorder.lock().unsent(phase.start + due, count);
        }
        if let Some(check) = flight.check.filter(|_| is_drained) {
            drop(select(check, deadline).await);
        }
        finish
    }
}

fn failed<T: Send + 'static>(error: Error) -> BoxFuture<'static, Result<T>> {
    Box::pin(std::future::ready(Err(error)))
}

/// A reply that is awaited, with the number of its request's slot.
struct SlotReply(usize, Reply);

impl Future for SlotReply {
    type Output = (usize, Result<Answer>);

    fn poll(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<Self::Output> {
        self.1.poll_unpin(task).map(|answer| (self.0, answer))
    }
}

/// A client's requests in flight, each in a slot. There are no more slots than the depth.
struct InFlight<'a> {
    caller: &'a Caller,
    recorder: &'a Mutex<Recorder>,
    replies: FuturesUnordered<SlotReply>,
    slots: Vec<Option<Request>>,
    free_slots: Vec<usize>,
    check: Option<JoinHandle<()>>,
    /// A closed loop sends nothing before this time, which an error moves on.
    resume: Instant,
}

impl<'a> InFlight<'a> {
    fn new(caller: &'a Caller, recorder: &'a Mutex<Recorder>, resume: Instant) -> Self {
        Self {
            caller,
            recorder,
            replies: FuturesUnordered::new(),
            slots: Vec::new(),
            free_slots: Vec::new(),
            check: None,
            resume,
        }
    }

    async fn send_all(&mut self, schedule: &mut Schedule<'_>, phase: Phase) {
        let RunContext { load, script, .. } = &*self.caller.context;
        let end = phase.start + phase.duration;
        let mut free_since = phase.start;
        let mut tester_delay = Duration::ZERO;
        while let Some(offset) = schedule.due_before(phase.duration) {
            if self.replies.len() == load.depth {
                self.receive_down_to(load.depth - 1).await;
                free_since = Instant::now();
            }
            let earliest =
                if load.pace == Pace::Closed { self.resume.min(end) } else { phase.start + offset };
            self.receive_until(earliest).await;
            let sent = Instant::now();
            let due = if load.pace == Pace::Closed { sent } else { earliest };
            // However short the run, each client sends once.
            if load.pace == Pace::Closed && due >= end && !self.slots.is_empty() {
                return;
            }
            // Time lost with room to send is the tester's fault, and delays later requests until it is made up.
            tester_delay = (sent - due).min(tester_delay + (sent - free_since.max(due)));
            free_since = sent;
            let case = script.order[schedule.line(script.order.len())];
            let token_line = self.caller.token_line;
            self.send(Request { case, part: script.part_of(case), token_line, due, sent, tester_delay });
            schedule.advance();
            tokio::task::coop::consume_budget().await;
        }
    }

    fn send(&mut self, request: Request) {
        let slot = self.free_slots.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.replies.push(SlotReply(slot, self.caller.send_in_time(request.case, slot)));
        self.slots[slot] = Some(request);
    }

    async fn receive_down_to(&mut self, in_flight: usize) {
        while self.replies.len() > in_flight
            && let Some((slot, answer)) = self.replies.next().await
        {
            self.record_answer(slot, answer);
        }
    }

    async fn receive_until(&mut self, time: Instant) {
        if time > Instant::now() {
            let mut alarm = pin!(wait_until(time, self.caller.context.load.spin));
            tokio::select! {
                biased;
                () = self.receive_down_to(0) => alarm.await,
                () = &mut alarm => {}
            }
        }
    }

    fn record_answer(&mut self, slot: usize, answer: Result<Answer>) {
        let Some(request) = self.slots[slot].take() else { return };
        self.free_slots.push(slot);
        let context = &self.caller.context;
        let mut recorder = self.recorder.lock();
        match answer {
            Ok(answer) => {
                let now = recorder.succeeded(&request, &context.script.cases[request.case], &answer);
                if let Some(period) = context.load.check_every
                    && now >= recorder.next_check
                    && self.check.as_ref().is_none_or(JoinHandle::is_finished)
                    && let Some(check) = self.caller.check(request.case, answer.results)
                {
                    recorder.next_check = now + period;
                    let context = context.clone();
                    self.check =
                        Some(tokio::spawn(check.map(move |verdict| context.checks.lock().record(verdict))));
                }
            }
            Err(error) => {
                recorder.failed(&request, &error);
                // Only shed load waits as it is told. Otherwise the pause would hide when the server recovers.
                let pause = error.retry_after().filter(|_| error.reason() == Reason::QueueFull);
                self.resume = Instant::now() + pause.unwrap_or(PAUSE_AFTER_ERROR).min(LONGEST_PAUSE);
                if error.is_lease_lost() {
                    context.stop.fail(format!("the run ended early, as a lease was lost: {error}"));
                }
            }
        }
    }
}

//! One client, and the one loop that serves every kind of load.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::future::{BoxFuture, select};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use telegpu_client::{Error, Reason, Result};
use tokio::task::JoinHandle;
use tokio::time::{sleep, sleep_until};

use super::recorder::{Recorder, Request};
use super::schedule::{Schedule, wait_until};
use super::{Pace, Phase, Scene};
use crate::bench::check::{self, Check, Evidence};
use crate::bench::workloads::{Answer, Link, Reply, Sender};

/// How long answers are still awaited after a halt.
const HALTED_DRAIN: Duration = Duration::from_secs(1);
/// Keeps a closed loop from spinning on an error that comes at once.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Caller {
    pub number: usize,
    pub token_line: Option<usize>,
    pub link: Arc<Link>,
    pub scene: Arc<Scene>,
    /// For each case, a sender for all lanes or one for each.
    senders: Vec<Vec<Sender>>,
}

impl Caller {
    /// Sends each request once, so that what can never work is told as such, and not as a million errors.
    pub async fn prepare(
        number: usize,
        token_line: Option<usize>,
        link: Arc<Link>,
        scene: Arc<Scene>,
    ) -> Result<Self> {
        let copies = if scene.load.is_independent { scene.load.depth } else { 1 };
        let cases = scene.script.cases.iter();
        let senders =
            cases.map(|case| (0..copies).map(|_| (case.prepare)(&link)).collect()).collect::<Result<_>>()?;
        let caller = Self { number, token_line, link, scene, senders };
        for case in 0..caller.senders.len() {
            for lane in 0..copies {
                let answer = caller.send(case, lane).await?;
                if let Some(check) = caller.check(case, answer.evidence) {
                    let verdict = check
                        .await
                        .map_err(|error| error.within("in a check, which --no-check leaves out"))?;
                    caller.scene.checks.lock().record(Ok(verdict));
                }
            }
        }
        Ok(caller)
    }

    pub fn send(&self, case: usize, lane: usize) -> Reply {
        let senders = &self.senders[case];
        senders[lane % senders.len()]().unwrap_or_else(failed)
    }

    fn check(&self, case: usize, evidence: Evidence) -> Option<Check> {
        self.scene.load.check_every?;
        let started = check::start(evidence, &self.scene.script.cases[case].oracle, &self.link.sampler);
        started.unwrap_or_else(|error| Some(failed(error)))
    }

    /// Returns when it stopped waiting for answers.
    pub async fn play(&self, phase: Phase, recorder: &Mutex<Recorder>) -> Instant {
        let Scene { load, script, halt, .. } = &*self.scene;
        let mut schedule =
            Schedule::new(load.pace, &script.times, self.number, load.spread.clients, load.seed);
        let mut flight = Flight::new(self, recorder, phase.start);
        let end = phase.start + phase.duration;
        tokio::select! {
            biased;
            _ = halt.wait() => {}
            () = flight.send_all(&mut schedule, phase) => {}
            () = sleep_until((end + phase.catch_up).into()) => {}
        }
        let scheduled =
            halt.time().map_or(end, |halted| halted.min(end)).saturating_duration_since(phase.start);
        let mut patience = pin!(async {
            tokio::select! {
                () = sleep(load.drain) => {}
                () = halt.wait().then(|halted| sleep_until((halted + HALTED_DRAIN).into())) => {}
            }
        });
        let is_drained = tokio::select! {
            biased;
            () = flight.land_down_to(0) => true,
            () = &mut patience => false,
        };
        let finish = Instant::now();
        for request in flight.lanes.iter().flatten() {
            recorder.lock().unanswered(request, self.token_line);
        }
        for (due, count) in schedule.backlog(scheduled) {
            recorder.lock().unsent(phase.start + due, count);
        }
        if let Some(check) = flight.check.filter(|_| is_drained) {
            drop(select(check, patience).await);
        }
        finish
    }
}

fn failed<T: Send + 'static>(error: Error) -> BoxFuture<'static, Result<T>> {
    Box::pin(std::future::ready(Err(error)))
}

/// A reply, with its lane.
struct Awaited(usize, Reply);

impl Future for Awaited {
    type Output = (usize, Result<Answer>);

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        self.1.poll_unpin(context).map(|answer| (self.0, answer))
    }
}

/// A client's requests in flight, each in a lane. There are no more lanes than the depth.
struct Flight<'a> {
    caller: &'a Caller,
    recorder: &'a Mutex<Recorder>,
    replies: FuturesUnordered<Awaited>,
    lanes: Vec<Option<Request>>,
    free_lanes: Vec<usize>,
    check: Option<JoinHandle<()>>,
    /// A closed loop sends nothing before this.
    resume: Instant,
}

impl<'a> Flight<'a> {
    fn new(caller: &'a Caller, recorder: &'a Mutex<Recorder>, resume: Instant) -> Self {
        let (lanes, free_lanes) = Default::default();
        Self { caller, recorder, replies: FuturesUnordered::new(), lanes, free_lanes, check: None, resume }
    }

    async fn send_all(&mut self, schedule: &mut Schedule<'_>, phase: Phase) {
        let Scene { load, script, .. } = &*self.caller.scene;
        let end = phase.start + phase.duration;
        let (mut free_since, mut tester_delay) = (phase.start, Duration::ZERO);
        while let Some(offset) = schedule.due_before(phase.duration) {
            if self.replies.len() == load.depth {
                self.land_down_to(load.depth - 1).await;
                free_since = Instant::now();
            }
            let earliest =
                if load.pace == Pace::Closed { self.resume.min(end) } else { phase.start + offset };
            self.land_until(earliest).await;
            let sent = Instant::now();
            let due = if load.pace == Pace::Closed { sent } else { earliest };
            // However short the run, each client sends once.
            if load.pace == Pace::Closed && due >= end && !self.lanes.is_empty() {
                return;
            }
            // Time lost with room to send is the tester's fault, and delays later requests until it is made up.
            tester_delay = (sent - due).min(tester_delay + (sent - free_since.max(due)));
            free_since = sent;
            let case = script.order[schedule.line(script.order.len())];
            self.send(Request { case, due, sent, tester_delay });
            schedule.advance();
            tokio::task::coop::consume_budget().await;
        }
    }

    fn send(&mut self, request: Request) {
        let lane = self.free_lanes.pop().unwrap_or_else(|| {
            self.lanes.push(None);
            self.lanes.len() - 1
        });
        self.replies.push(Awaited(lane, self.caller.send(request.case, lane)));
        self.lanes[lane] = Some(request);
    }

    async fn land_down_to(&mut self, in_flight: usize) {
        while self.replies.len() > in_flight
            && let Some((lane, answer)) = self.replies.next().await
        {
            self.land(lane, answer);
        }
    }

    async fn land_until(&mut self, time: Instant) {
        if time > Instant::now() {
            let mut alarm = pin!(wait_until(time, self.caller.scene.load.spin));
            tokio::select! {
                biased;
                () = self.land_down_to(0) => alarm.await,
                () = &mut alarm => {}
            }
        }
    }

    fn land(&mut self, lane: usize, answer: Result<Answer>) {
        let Some(request) = self.lanes[lane].take() else { return };
        self.free_lanes.push(lane);
        let Caller { scene, token_line, .. } = self.caller;
        let mut recorder = self.recorder.lock();
        match answer {
            Ok(answer) => {
                let now = recorder.succeeded(
                    &request,
                    &scene.script.cases[request.case],
                    answer.device_time,
                    *token_line,
                );
                if let Some(period) = scene.load.check_every
                    && now >= recorder.next_check
                    && self.check.as_ref().is_none_or(JoinHandle::is_finished)
                    && let Some(check) = self.caller.check(request.case, answer.evidence)
                {
                    recorder.next_check = now + period;
                    let scene = scene.clone();
                    self.check =
                        Some(tokio::spawn(check.map(move |verdict| scene.checks.lock().record(verdict))));
                }
            }
            Err(error) => {
                recorder.failed(&error, *token_line);
                self.resume =
                    Instant::now() + error.retry_after().unwrap_or(PAUSE_AFTER_ERROR).min(LONGEST_PAUSE);
                if matches!(error.reason(), Reason::WorkerLost | Reason::LeaseExpired | Reason::LeaseNotFound)
                {
                    scene.halt.fail(format!("the run ended early, as a lease was lost: {error}"));
                }
            }
        }
    }
}

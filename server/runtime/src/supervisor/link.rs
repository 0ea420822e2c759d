//! Messages to one worker, and its replies.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};
use telegpu_graph::{Error, Reason, Result};
use telegpu_ipc::Mailbox;
use telegpu_ipc::messages::{FromWorker, Outcome, Request, ToWorker};
use telegpu_shm::{Payer, Region, RingWatcher};
use tokio::sync::{SetOnce, oneshot, watch};

use super::plans::KnownPlans;
use crate::poller;
use crate::poller::Polled;

pub type WorkerMailbox = Mailbox<ToWorker, FromWorker>;

pub struct Link {
    /// The device, such as `cuda:0`.
    pub label: String,
    pub process_id: u32,
    pub plans: KnownPlans,
    state: Mutex<State>,
    watcher: RingWatcher,
    /// How many requests are unanswered, for those who only look.
    in_flight: AtomicUsize,
    /// Whether the process has shown lately that it runs. A lost worker fails requests at once, so it counts as responsive.
    responsive: watch::Sender<bool>,
    loss: SetOnce<Error>,
}

struct State {
    mailbox: WorkerMailbox,
    unanswered: HashMap<u64, Box<dyn Listener>>,
    next_request: u64,
}

/// What a request keeps until the worker is done with it.
pub trait Held: Send {
    /// Called once the request has gone well, or was refused with a bill for the worker's time.
    fn settle(&mut self, _: &Outcome) {}

    /// Whether a long wait for the answer means that the worker is stuck.
    fn shows_if_stuck(&self) -> bool {
        true
    }

    /// Called when the worker stops responding, to give back whatever other devices need.
    fn let_go(&mut self) {}
}

impl Held for () {}

/// Hears how a request went, on whichever thread delivers the answer.
pub trait Listener: Held {
    /// With an error, this can be called under any lock of the requester's, since any message may find the worker lost.
    fn finish(self: Box<Self>, outcome: Result<Outcome>);
}

/// Passes the answer on to a [`Completion`].
struct Awaited<H> {
    reply: oneshot::Sender<Result<Outcome>>,
    held: H,
}

impl<H: Held> Held for Awaited<H> {
    fn settle(&mut self, outcome: &Outcome) {
        self.held.settle(outcome);
    }

    fn shows_if_stuck(&self) -> bool {
        self.held.shows_if_stuck()
    }

    fn let_go(&mut self) {
        self.held.let_go();
    }
}

impl<H: Held> Listener for Awaited<H> {
    fn finish(self: Box<Self>, outcome: Result<Outcome>) {
        drop(self.reply.send(outcome));
    }
}

/// The reply to come. The request goes on if this is dropped.
pub struct Completion(oneshot::Receiver<Result<Outcome>>);

impl Completion {
    pub async fn wait(self) -> Result<Outcome> {
        let outcome = self.0.await;
        poller::stay_awake();
        outcome
            .unwrap_or_else(|_| Err(Reason::Internal.error("a request to the worker was dropped unanswered")))
    }
}

/// In the order of sending, so that the first error is the cause of the others.
pub async fn wait_for_all(completions: Vec<Completion>) -> Result<()> {
    for completion in completions {
        completion.wait().await?;
    }
    Ok(())
}

impl Link {
    pub(super) fn new(label: String, process_id: u32, mailbox: WorkerMailbox) -> Arc<Self> {
        let watcher = mailbox.channel.watcher();
        let state = Mutex::new(State { mailbox, unanswered: HashMap::default(), next_request: 0 });
        Arc::new(Self {
            label,
            process_id,
            plans: KnownPlans::default(),
            state,
            watcher,
            in_flight: 0.into(),
            responsive: watch::Sender::new(true),
            loss: SetOnce::new(),
        })
    }

    /// Sends a request, and keeps `held` until the worker is done with it.
    pub fn request(
        self: &Arc<Self>,
        payer: Payer,
        request: Request,
        held: impl Held + 'static,
    ) -> Completion {
        let (reply, completion) = oneshot::channel();
        self.request_for(payer, request, Box::new(Awaited { reply, held }));
        Completion(completion)
    }

    /// Sends a request whose answer needs no task to wait for it.
    pub fn request_for(self: &Arc<Self>, payer: Payer, request: Request, listener: Box<dyn Listener>) {
        let mut state = self.state.lock();
        if let Some(loss) = self.loss() {
            drop(state);
            return listener.finish(Err(loss.clone()));
        }
        let id = state.next_request;
        state.next_request += 1;
        let sent = state.mailbox.send(&ToWorker::Request(id, payer, request));
        // The worker is busy by now, and its answer cannot be read before the lock is free.
        state.unanswered.insert(id, listener);
        self.in_flight.store(state.unanswered.len(), Relaxed);
        drop(state);
        self.check_written(sent);
        poller::watch(self);
    }

    /// For a request that is sent right afterwards.
    pub fn send_region(&self, region: &Region) -> std::io::Result<()> {
        self.state.lock().mailbox.channel.send_region(region)
    }

    /// Sends a message that has no reply.
    pub fn tell(&self, message: &ToWorker) {
        if self.loss().is_none() {
            let sent = self.state.lock().mailbox.send(message);
            self.check_written(sent);
        }
    }

    /// The same for a message that can wait until the next one is sent.
    pub fn tell_later(&self, message: &ToWorker) {
        if self.loss().is_none() {
            let queued = self.state.lock().mailbox.queue(message);
            self.check_written(queued);
        }
    }

    fn check_written(&self, written: std::io::Result<()>) {
        if let Err(error) = written {
            self.lose(format_args!("could not be written to ({error})"));
        }
    }

    /// Hands out the replies that have come.
    pub(super) fn deliver(&self) {
        while self.deliver_one(self.state.lock()) {}
    }

    fn deliver_one(&self, mut state: MutexGuard<State>) -> bool {
        let problem = match state.mailbox.receive() {
            Ok(None) => return false,
            Ok(Some(FromWorker::Done(id, outcome))) => {
                return self.complete(state, id, |held| outcome.inspect(|outcome| held.settle(outcome)));
            }
            Ok(Some(FromWorker::Refused(id, error, bill))) => {
                return self.complete(state, id, |held| {
                    held.settle(&Outcome { bill, ..Outcome::default() });
                    Err(error)
                });
            }
            Ok(Some(FromWorker::PlansDropped(ids))) => {
                self.plans.forget(&ids);
                return true;
            }
            Ok(Some(FromWorker::Dying(cause))) => format!("lost its device ({cause})"),
            Ok(Some(_)) => "announced its start twice".to_owned(),
            Err(error) => format!("sent something unreadable ({error})"),
        };
        drop(state);
        self.lose(problem);
        false
    }

    /// Hands a request its reply, which `settle` gives. Says whether there was such a request.
    fn complete(
        &self,
        mut state: MutexGuard<State>,
        id: u64,
        settle: impl FnOnce(&mut dyn Held) -> Result<Outcome>,
    ) -> bool {
        let listener = state.unanswered.remove(&id);
        self.in_flight.store(state.unanswered.len(), Relaxed);
        drop(state);
        let Some(mut listener) = listener else {
            self.lose("answered a request that was never made");
            return false;
        };
        let outcome = settle(&mut *listener);
        listener.finish(outcome);
        poller::note_answer();
        true
    }

    /// Gives the watchdog a request to time, if the worker may be stuck and owes only plans, which can take long.
    pub(super) fn probe_if_in_doubt(self: &Arc<Self>) {
        let is_in_doubt = self.in_flight.load(Relaxed) > 0 || !self.is_responsive();
        if is_in_doubt && self.oldest_request().is_none() {
            drop(self.request(Payer::default(), Request::Report, ()));
        }
    }

    pub(super) fn oldest_request(&self) -> Option<u64> {
        let state = self.state.lock();
        state.unanswered.iter().filter(|(_, listener)| listener.shows_if_stuck()).map(|(&id, _)| id).min()
    }

    /// Gives the worker up, and fails all that waits for it. `what_happened` completes "the worker …".
    pub(super) fn lose(&self, what_happened: impl Display) {
        let loss = Reason::WorkerLost.error(format!("the worker of {} {what_happened}", self.label));
        if self.loss.set(loss.clone()).is_ok() {
            let unanswered = std::mem::take(&mut self.state.lock().unanswered);
            self.in_flight.store(0, Relaxed);
            self.note_responsive(true);
            for listener in unanswered.into_values() {
                listener.finish(Err(loss.clone()));
            }
        }
    }

    pub(super) fn note_responsive(&self, is_responsive: bool) {
        let update = |known: &mut bool| {
            let now = is_responsive || self.loss().is_some();
            std::mem::replace(known, now) != now
        };
        if self.responsive.send_if_modified(update) && !is_responsive {
            self.state.lock().unanswered.values_mut().for_each(|listener| listener.let_go());
        }
    }

    pub fn is_responsive(&self) -> bool {
        *self.responsive.borrow()
    }

    pub async fn until_responsive_is(&self, wanted: bool) {
        drop(self.responsive.subscribe().wait_for(|&is_responsive| is_responsive == wanted).await);
    }

    /// Says why the worker should get no new callers, if it is lost or does not respond.
    pub fn trouble(&self) -> Option<Error> {
        let silence =
            || Reason::DeviceUnavailable.error(format!("the worker of {} does not respond", self.label));
        self.loss().cloned().or_else(|| (!self.is_responsive()).then(silence))
    }

    pub fn loss(&self) -> Option<&Error> {
        self.loss.get()
    }

    pub async fn lost(&self) -> Error {
        self.loss.wait().await.clone()
    }
}

impl Polled for Link {
    fn watcher(&self) -> &RingWatcher {
        &self.watcher
    }

    fn is_awaited(&self) -> bool {
        self.in_flight.load(Relaxed) > 0
    }

    fn take_news(&self) {
        // Another thread may be delivering, or sending. Then the news is gone or still there at the next look.
        if self.state.try_lock().is_some_and(|state| self.deliver_one(state)) {
            self.deliver();
        }
    }

    fn take_last_news(&self) {
        self.deliver();
    }
}

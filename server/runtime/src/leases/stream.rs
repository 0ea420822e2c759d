//! A lease's command stream, which outlives the connections that carry it.

use std::sync::{Arc, Weak};

use foldhash::HashMap;
use parking_lot::Mutex;
use telegpu_graph::Result;
use telegpu_proto::TraceParent;
use telegpu_proto::command::Reply;
use telegpu_proto::v1::ExecuteResponse;
use telegpu_proto::v1::execute_response::Outcome;
use tokio::sync::{Notify, mpsc, watch};
use tokio_stream::{Stream, StreamExt};
use tokio_util::sync::CancellationToken;

use super::backlog::Charge;
use super::fingerprint::Fingerprint;
use super::replies::Replies;
use super::snapshot::StreamState;
use super::transfer::Transfer;
use crate::logging::{self, CallLog};
use crate::settings::Limits;
use crate::users::User;

/// A reply on its way out. It counts as backlog until the connection takes it, so the server stops reading
/// from a caller who stops reading.
type Outgoing = (Result<ExecuteResponse>, Option<Arc<Charge>>);
pub(crate) type Outbox = mpsc::UnboundedSender<Outgoing>;

pub(crate) struct CommandStream {
    user: User,
    successes: metrics::Counter,
    /// The sequence number of the last command that was taken.
    pub(super) taken: u64,
    pub(super) running: HashMap<u64, Running>,
    /// Wakes its waiters when a command is taken, and when the last running command ends.
    pub(super) progress: Arc<Notify>,
    pub(super) replies: Replies,
    outbox: Option<Outbox>,
    /// The receiving end of the latest outbox, kept so that the next call to attach can empty it.
    unread: Weak<Mutex<mpsc::UnboundedReceiver<Outgoing>>>,
    flow: Flow,
    /// Once this is set, no more commands are taken, and those that were go on without their client.
    is_frozen: bool,
    /// Whether the stream goes on from a snapshot, which may have been an old one.
    is_resumed: bool,
    /// Whether launches may proceed.
    presence: watch::Sender<bool>,
}

/// When a stream's launches may proceed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Flow {
    WhileAttached,
    Always,
    Paused,
}

/// What a command is known by: in its stream, among its resends, and in its caller's trace.
#[derive(Clone, Copy)]
pub(crate) struct CommandId {
    pub sequence: u64,
    pub fingerprint: Fingerprint,
    pub trace: Option<TraceParent>,
}

pub(crate) struct Running {
    /// This is `None` for a command that went to the worker at once, which cannot be cancelled.
    pub cancel: Option<CancellationToken>,
    pub transfer: Option<Arc<Transfer>>,
    pub fingerprint: Fingerprint,
}

impl CommandStream {
    pub fn new(limits: &Limits, user: &User) -> Self {
        Self {
            user: user.clone(),
            successes: logging::successful_commands(),
            taken: 0,
            running: HashMap::default(),
            progress: Arc::default(),
            replies: Replies::new(
                limits.max_queued_bytes.saturating_add(2 * limits.max_message),
                user.quotas.kept_reply_bytes.count(0),
            ),
            unread: Weak::new(),
            outbox: None,
            flow: Flow::WhileAttached,
            is_frozen: false,
            is_resumed: false,
            presence: watch::Sender::default(),
        }
    }

    /// Replaces the attached call with a new one. Returns the sender and the stream of the new call's replies.
    pub fn attach(&mut self) -> (Outbox, impl Stream<Item = Result<ExecuteResponse>> + use<>) {
        let (outbox, replies) = mpsc::unbounded_channel();
        let replies = Arc::new(Mutex::new(replies));
        // Replies that the old connection never took must not fill the backlog. `self.replies` still has copies.
        let old_receiver = std::mem::replace(&mut self.unread, Arc::downgrade(&replies));
        if let Some(unread) = old_receiver.upgrade() {
            while unread.lock().try_recv().is_ok() {}
        }
        self.outbox = Some(outbox.clone());
        self.announce_presence();
        let replies = futures_util::stream::poll_fn(move |context| replies.lock().poll_recv(context));
        (outbox, replies.map(|(reply, _charge)| reply))
    }

    pub fn detach(&mut self) {
        self.outbox = None;
        self.announce_presence();
    }

    pub fn set_flow(&mut self, flow: Flow) {
        self.flow = flow;
        self.announce_presence();
    }

    pub fn freeze(&mut self) {
        self.is_frozen = true;
        self.announce_presence();
    }

    pub fn is_frozen(&self) -> bool {
        self.is_frozen
    }

    fn announce_presence(&self) {
        let may_proceed = match self.flow {
            Flow::WhileAttached => self.is_attached(),
            Flow::Always => true,
            Flow::Paused => false,
        };
        self.presence.send_replace(may_proceed || self.is_frozen);
    }

    /// No command may be running.
    pub fn state(&self) -> StreamState {
        let (acknowledged, replies) = self.replies.all();
        StreamState { taken: self.taken, acknowledged, replies }
    }

    pub fn resume(&mut self, state: StreamState) {
        self.taken = state.taken;
        self.is_resumed = true;
        self.replies.resume(state.acknowledged, state.replies);
    }

    /// Subscribes to whether launches may proceed. The receiver is also woken whenever a call attaches.
    pub fn presence(&self) -> watch::Receiver<bool> {
        self.presence.subscribe()
    }

    pub fn is_attached(&self) -> bool {
        self.outbox.is_some()
    }

    pub fn flows_as_usual(&self) -> bool {
        self.flow == Flow::WhileAttached && !self.is_frozen
    }

    pub fn is_attached_to(&self, outbox: &Outbox) -> bool {
        self.outbox.as_ref().is_some_and(|current| current.same_channel(outbox))
    }

    pub fn taken(&self) -> u64 {
        self.taken
    }

    pub fn note_taken(&mut self, sequence: u64) {
        self.taken = sequence;
        self.tell_of_progress();
    }

    /// Wakes those who wait for progress. Each holds a clone of the `Arc`, so without any this skips the lock
    /// in `Notify`.
    fn tell_of_progress(&self) {
        if Arc::strong_count(&self.progress) > 1 {
            self.progress.notify_waiters();
        }
    }

    pub fn add_running(&mut self, sequence: u64, running: Running) {
        self.running.insert(sequence, running);
        self.note_taken(sequence);
    }

    pub fn cancel(&self, sequence: u64) {
        if let Some(cancel) = self.running.get(&sequence).and_then(|running| running.cancel.as_ref()) {
            cancel.cancel();
        }
    }

    pub fn acknowledge(&mut self, sequence: u64) {
        self.replies.acknowledge(sequence.min(self.taken));
    }

    /// Returns whether the client has had a reply to a command that the snapshot behind this stream knew nothing of.
    pub fn is_behind(&self, acknowledged: u64) -> bool {
        self.is_resumed && acknowledged > self.taken
    }

    /// Returns the fingerprint of a command that is running, or whose reply is still kept.
    pub fn fingerprint_of(&self, sequence: u64) -> Option<Fingerprint> {
        let running = self.running.get(&sequence).map(|running| running.fingerprint);
        running.or_else(|| self.replies.fingerprint_of(sequence))
    }

    /// Returns a command's reply, or `None` while the command is still running.
    pub fn finished_reply(&self, sequence: u64) -> Option<ExecuteResponse> {
        (!self.running.contains_key(&sequence)).then(|| self.replies.repeat(sequence))
    }

    pub fn respond(&mut self, id: CommandId, reply: Result<Reply>, charge: Arc<Charge>) {
        let CommandId { sequence, fingerprint, trace } = id;
        match (&reply, &trace) {
            (Ok(_), None) => self.successes.increment(1),
            (Ok(_), Some(trace)) => {
                self.successes.increment(1);
                tracing::debug!(user = self.user.name, traceparent = trace.as_str(), sequence, "command");
            }
            (Err(error), _) => logging::failed_commands(error.reason()).increment(1),
        }
        let noted = |error| CallLog::new("Execute", trace).note(error, Some(&self.user));
        let outcome = reply.map_or_else(|error| Some(Outcome::Error(noted(error).into())), Reply::encode);
        let response = ExecuteResponse { sequence, outcome };
        self.replies.keep(response.clone(), Some(fingerprint));
        if let Some(outbox) = &self.outbox {
            drop(outbox.send((Ok(response), Some(charge))));
        }
        if self.running.remove(&sequence).is_some() && self.running.is_empty() {
            self.tell_of_progress();
        }
    }
}

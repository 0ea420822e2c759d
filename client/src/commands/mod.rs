//! The commands of a lease, from their submission to their replies.
//!
//! Each is an `entry` of the `queue`, for which there must be `room`. The `stream` module carries them, through the
//! methods in `carriers`.

mod carriers;
mod entry;
mod payload;
mod queue;
mod room;
mod state;
mod ticket;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_proto::TraceParent;
use telegpu_proto::command::Reply;
use telegpu_proto::v1::FreeTensorRequest;
use telegpu_proto::v1::command::Kind;
use tokio::sync::{mpsc, oneshot};

pub use entry::{OnSend, Purpose};
pub use payload::Payload;
pub use room::Bound;
pub use ticket::{Ticket, WeakTicket};

use crate::call::Scope;
use crate::connection::Tasks;
use crate::spin::Waits;
use entry::Extras;
use payload::ENVELOPE_BYTES;
use queue::Cancellation;
use state::State;

/// Commands count as stalled once none has been sent or answered for this long.
const STALL: Duration = Duration::from_millis(250);

#[derive(Clone, Copy)]
pub struct Settings {
    pub max_message_bytes: u64,
    pub bound: Bound,
    /// These two are for a call that sets none of its own.
    pub timeout: Option<Duration>,
    pub trace: Option<TraceParent>,
}

pub struct Commands {
    pub settings: Settings,
    /// Cancellations also go as calls of their own, since the server stops reading a stream whose queue is full.
    cancellations: mpsc::UnboundedSender<u64>,
    state: Mutex<State>,
    /// Callers who wait for room line up here.
    turnstile: tokio::sync::Mutex<()>,
    pub waits: Waits,
    /// These carry the commands while there is no ring.
    tasks: Tasks,
}

impl Commands {
    pub fn new(
        settings: Settings,
        cancellations: mpsc::UnboundedSender<u64>,
        waits: Waits,
        tasks: Tasks,
    ) -> Arc<Self> {
        Arc::new(Self {
            settings,
            cancellations,
            state: Mutex::default(),
            turnstile: Default::default(),
            waits,
            tasks,
        })
    }

    pub fn submit(&self, payload: impl Into<Payload>, purpose: Purpose) -> Result<Ticket> {
        self.submit_with(payload.into(), purpose, None)
    }

    pub fn submit_with(&self, payload: Payload, purpose: Purpose, on_send: Option<OnSend>) -> Result<Ticket> {
        let bytes = (payload.bytes + ENVELOPE_BYTES) as u64;
        if bytes > self.settings.max_message_bytes {
            refuse!(
                LimitExceeded,
                "the command takes {}, and the server's limit is {}; split it",
                Size(bytes),
                Size(self.settings.max_message_bytes)
            );
        }
        let scope = Scope::current();
        let extras = Extras {
            deadline: if purpose == Purpose::Call { scope.deadline_or(self.settings.timeout) } else { None },
            trace: scope.trace.or(self.settings.trace),
            span: tracing::debug_span!("command", kind = payload.name, bytes = payload.bytes),
            on_send,
        };
        let extras = extras.boxed_if_any();
        let mut state = self.state.lock();
        if let Some(cause) = &state.ending {
            return Err(cause.clone());
        }
        // A command that finds the queue empty is sent at once, by this thread. Those behind it are sent in batches.
        let is_first = state.queue.len() == 0;
        let goes_at_once = is_first && payload.is_encoded();
        let is_free = matches!(purpose, Purpose::FreeTensor { .. } | Purpose::FreeGraph);
        let ticket = state.queue.push(payload, purpose, extras);
        if state.outage.is_some() {
            state.queue.count_upload(&ticket);
        }
        if let Some(recorded) = state.recorded.as_mut().filter(|_| purpose != Purpose::Call) {
            recorded.push(ticket.downgrade());
        }
        let mut sender = None;
        match (goes_at_once, &state.ring) {
            (true, Some(_)) => state.send_through_ring(),
            // Nobody waits for a free, so it can share the next command's system call.
            (true, None) if !is_free => sender = state.sender.take(),
            _ => state.wake_sender(),
        }
        if is_first {
            self.waits.begin_or_end();
        }
        drop(state);
        if let Some(sender) = sender {
            self.tasks.run_for(sender);
        }
        Ok(ticket)
    }

    /// Frees the tensor that `origin` has made. It fails only if the lease has ended, and the tensor with it.
    pub fn free_tensor(&self, handle: u64, origin: &Ticket) -> Result<Ticket> {
        self.state.lock().queue.note_dropped(origin);
        let free = Kind::FreeTensor(FreeTensorRequest { handle, ..Default::default() });
        self.submit(free, Purpose::FreeTensor { handle, origin: origin.position() })
    }

    /// Waits for a command's outcome. If that is due soon, the waiting thread itself watches for it.
    pub async fn wait(&self, ticket: &Ticket) -> Result<Reply> {
        if !ticket.is_settled() {
            let ring = self.ring();
            let look = || {
                match &ring {
                    Some(ring) if ring.has_news() && !self.exchange() => return true,
                    Some(_) => {}
                    None => self.tasks.look(),
                }
                ticket.is_settled()
            };
            self.waits.watch(look).await;
        }
        ticket.wait().await
    }

    pub fn cancel(&self, ticket: &Ticket) {
        let mut state = self.state.lock();
        match state.queue.cancel(ticket) {
            Cancellation::Withdrawn(entry) => {
                ticket.settle(Err(Reason::Cancelled.error("the command was cancelled")));
                self.note_withdrawal(&mut state);
                drop(state);
                drop(entry);
            }
            Cancellation::TellServer(sequence) => {
                let _ = self.cancellations.send(sequence);
                state.wake_sender();
            }
            Cancellation::Noted => {}
        }
    }

    fn note_withdrawal(&self, state: &mut State) {
        state.note_shorter_queue();
        if state.queue.len() == 0 {
            self.waits.begin_or_end();
        }
    }

    /// Whenever commands stall, drops the unsent ones whose results are all gone. A server that keeps up gets every
    /// command, so that a program which only times them gets a true figure.
    pub async fn sweep_during_stalls(&self) {
        let mut progress_before = None;
        loop {
            tokio::time::sleep(STALL).await;
            let mut state = self.state.lock();
            let progress = state.queue.progress();
            let is_stalled = progress.is_some() && progress == progress_before;
            progress_before = progress;
            let garbage = if is_stalled { state.queue.sweep() } else { Vec::new() };
            if !garbage.is_empty() {
                self.note_withdrawal(&mut state);
            }
            drop(state);
            drop(garbage);
        }
    }

    pub fn unanswered(&self) -> usize {
        let state = self.state.lock();
        if state.ending.is_some() { 0 } else { state.queue.len() }
    }

    pub fn bytes_under_way(&self) -> u64 {
        self.state.lock().queue.bytes_under_way()
    }

    /// Waits until the server has answered the commands so far, less the `newest`.
    ///
    /// Their tickets would not do, since one may hold the error of a connection that has come back since.
    pub async fn drain(&self, newest: usize) -> Result<()> {
        let (answer, answered) = oneshot::channel();
        {
            let mut state = self.state.lock();
            if let Some(cause) = &state.ending {
                return Err(cause.clone());
            }
            let Some(last) = state.queue.tickets().nth_back(newest).map(Ticket::position) else {
                return Ok(());
            };
            state.drains.retain(|(_, drain)| !drain.is_closed());
            state.drains.push((last, answer));
        }
        answered.await.map_err(Error::internal)?
    }

    /// Starts or stops collecting the commands that leave something on the device. Returns those so far.
    pub fn record(&self, is_on: bool) -> Vec<WeakTicket> {
        std::mem::replace(&mut self.state.lock().recorded, is_on.then(Vec::new)).unwrap_or_default()
    }

    pub fn ending(&self) -> Option<Error> {
        self.state.lock().ending.clone()
    }

    /// Stops everyone's wait. The commands keep their places and run if the server comes back, since
    /// cancelling one would cost the tensor that it overwrites.
    pub fn give_up_waiting(&self, cause: &Error) {
        let mut state = self.state.lock();
        state.fail_waits(cause);
        state.outage = Some(cause.clone());
    }

    pub fn note_server_is_back(&self) {
        let mut state = self.state.lock();
        state.outage = None;
        if state.restart_notice.take().is_some() {
            state.restart_end = Some(Instant::now());
        }
    }

    pub fn may_reconnect_after(&self, failure: &Error) -> bool {
        self.state.lock().may_reconnect_after(failure)
    }

    pub fn awaits_restart(&self) -> bool {
        self.state.lock().awaits_restart()
    }

    /// Fails every command, now and from now on. Of several causes, it keeps and returns the first.
    pub fn end(&self, cause: Error) -> Error {
        let mut state = self.state.lock();
        let cause = state.end(cause);
        let queue = std::mem::take(&mut state.queue);
        drop(state);
        drop(queue);
        cause
    }
}

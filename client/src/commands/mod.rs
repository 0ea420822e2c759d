//! The commands of a lease, from their submission to their replies.
//!
//! The `stream` module carries them, over a gRPC call or through a shared ring.

mod payload;
mod queue;
mod ticket;

use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, Size, refuse};
use telegpu_proto::chunks::append_frame;
use telegpu_proto::command::Reply;
use telegpu_proto::v1::ExecuteResponse;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::execute_response::Outcome;
use tokio::sync::{mpsc, oneshot};

pub use payload::Payload;
pub use ticket::Ticket;

use crate::connection::Tasks;
use crate::same_host::Ring;
use crate::spin::Waits;
use payload::ENVELOPE_BYTES;
use queue::Queue;

/// Messages that are ready together go into one HTTP/2 frame, up to this size.
const BATCH_BYTES: usize = 16 << 10;
/// Commands that are queued for a server which has been away for long may take this much memory.
const MAX_BYTES_DURING_OUTAGE: u64 = 64 << 20;
const COMMAND_OVERHEAD_BYTES: u64 = 1024;

pub struct Commands {
    max_message_bytes: u64,
    /// Cancellations also go as calls of their own, since the server stops reading a stream whose queue is full.
    cancellations: mpsc::UnboundedSender<u64>,
    state: Mutex<State>,
    pub waits: Waits,
    /// These carry the commands while there is no ring.
    tasks: Tasks,
}

#[derive(Default)]
struct State {
    queue: Queue,
    /// This numbers the gRPC calls that have carried the commands. Only the latest gets any.
    call: u64,
    /// While there is a ring, any thread that holds the lock may send and receive through it.
    ring: Option<Arc<Ring>>,
    /// This wakes the task that sends.
    sender: Option<Waker>,
    ending: Option<Error>,
    outage: Option<Outage>,
    /// Each of these waits for every answer up to its sequence number.
    drains: Vec<(u64, oneshot::Sender<Result<()>>)>,
}

/// The server has been away for so long that nobody waits for it any more.
struct Outage {
    cause: Error,
    /// The commands that were queued since then take this much.
    queued_bytes: u64,
}

impl Commands {
    pub fn new(
        max_message_bytes: u64,
        cancellations: mpsc::UnboundedSender<u64>,
        waits: Waits,
        tasks: Tasks,
    ) -> Arc<Self> {
        Arc::new(Self { max_message_bytes, cancellations, state: Mutex::default(), waits, tasks })
    }

    pub fn submit(&self, payload: impl Into<Payload>) -> Result<Ticket> {
        let payload = payload.into();
        let bytes = (payload.bytes + ENVELOPE_BYTES) as u64;
        if bytes > self.max_message_bytes {
            refuse!(
                LimitExceeded,
                "the command takes {}, and the server's limit is {}; split it",
                Size(bytes),
                Size(self.max_message_bytes)
            );
        }
        let mut state = self.state.lock();
        if let Some(cause) = &state.ending {
            return Err(cause.clone());
        }
        // A free has nobody to repeat it, and there is only one for each handle.
        if let Some(outage) = state.outage.as_mut().filter(|_| !payload.is_free) {
            if outage.queued_bytes >= MAX_BYTES_DURING_OUTAGE {
                return Err(outage.cause.clone());
            }
            outage.queued_bytes += bytes + COMMAND_OVERHEAD_BYTES;
        }
        // A command that finds the queue empty is sent at once, by this thread. Those behind it are sent in batches.
        let is_first = state.queue.len() == 0;
        let goes_at_once = is_first && payload.is_encoded();
        let is_free = payload.is_free;
        let ticket = state.queue.push(payload);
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

    pub fn cancel(&self, sequence: u64) {
        let mut state = self.state.lock();
        if state.queue.cancel(sequence) {
            let _ = self.cancellations.send(sequence);
            state.wake_sender();
        }
    }

    pub fn unanswered(&self) -> usize {
        self.state.lock().queue.len()
    }

    /// Waits until the server has answered the commands so far, less the `newest`.
    ///
    /// Their tickets would not do, since one may hold the error of a connection that has come back since.
    pub async fn drain(&self, newest: usize) -> Result<()> {
        let (answer, answered) = oneshot::channel();
        {
            let mut state = self.state.lock();
            let Some(last) = state.queue.tickets().nth_back(newest).map(|ticket| ticket.sequence) else {
                return state.ending.clone().map_or(Ok(()), Err);
            };
            state.drains.retain(|(_, drain)| !drain.is_closed());
            state.drains.push((last, answer));
        }
        answered.await.map_err(Error::internal)?
    }

    pub fn ending(&self) -> Option<Error> {
        self.state.lock().ending.clone()
    }

    /// Stops everyone's wait. The commands keep their places and run if the server comes back, since
    /// cancelling one would cost the tensor that it overwrites.
    pub fn give_up_waiting(&self, cause: &Error) {
        let mut state = self.state.lock();
        state.fail_waits(cause);
        state.outage.get_or_insert_with(|| Outage { cause: cause.clone(), queued_bytes: 0 });
    }

    pub fn note_server_is_back(&self) {
        self.state.lock().outage = None;
    }

    pub fn end(&self, cause: Error) {
        self.state.lock().end(cause);
    }
}

/// These are for a gRPC call.
impl Commands {
    /// Starts over for a new call, with the lease's id and then every unanswered command. Returns the call's number.
    pub fn rewind(&self, lease_id: String) -> u64 {
        let mut state = self.state.lock();
        state.leave_ring();
        state.queue.rewind(Some(Action::AttachLeaseId(lease_id)));
        state.call += 1;
        state.call
    }

    /// Gives the next messages for a call. They are made only when the connection can take them.
    pub fn poll_frames(&self, call: u64, context: &Context) -> Poll<Option<Bytes>> {
        let mut state = self.state.lock();
        if state.call != call || state.ending.is_some() {
            return Poll::Ready(None);
        }
        if !state.queue.has_message() {
            state.sender = Some(context.waker().clone());
            return Poll::Pending;
        }
        let mut frames = Vec::with_capacity(4 * ENVELOPE_BYTES);
        while state.queue.has_message() && frames.len() < BATCH_BYTES {
            append_frame(&mut frames, |message| state.queue.write_message(message));
        }
        Poll::Ready(Some(frames.into()))
    }

    pub fn answer(&self, response: ExecuteResponse) {
        let mut state = self.state.lock();
        state.answer(response, &self.waits);
        if state.queue.has_message() {
            state.wake_sender();
        }
    }
}

/// These are for a shared ring.
impl Commands {
    /// Call it before any command is submitted. The ring is used until it breaks, or until a [`rewind`](Self::rewind).
    pub fn use_ring(&self, ring: Arc<Ring>) {
        self.state.lock().ring = Some(ring);
    }

    pub fn ring(&self) -> Option<Arc<Ring>> {
        self.state.lock().ring.clone()
    }

    /// Sends what is ready and takes the replies that have come. Says whether the ring is still in use.
    pub fn exchange(&self) -> bool {
        self.state.lock().exchange(&self.waits)
    }

    /// The same for the task that the doorbell wakes. It is ready once the ring is no longer in use.
    pub fn poll_ring(&self, context: &Context) -> Poll<()> {
        let mut state = self.state.lock();
        state.sender = Some(context.waker().clone());
        if state.exchange(&self.waits) { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl State {
    fn wake_sender(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }

    fn answer(&mut self, response: ExecuteResponse, waits: &Waits) {
        if let Some(ticket) = self.queue.take_answered(&response) {
            ticket.settle(Reply::decode(response.outcome));
            if self.queue.len() == 0 {
                waits.begin_or_end();
            } else if self.ring.is_some() {
                // While replies keep coming, polling spares the server a system call for each.
                waits.end_and_begin();
            }
        }
        if !self.drains.is_empty() {
            let oldest = self.queue.tickets().next().map_or(u64::MAX, |ticket| ticket.sequence);
            for (_, drain) in self.drains.extract_if(.., |(last, _)| *last < oldest) {
                drop(drain.send(Ok(())));
            }
        }
    }

    fn exchange(&mut self, waits: &Waits) -> bool {
        while let Some(reply) = self.ring.as_ref().and_then(|ring| ring.receive().transpose()) {
            match reply {
                Ok(ExecuteResponse { sequence: 0, outcome: Some(Outcome::Error(cause)) }) => {
                    // As over gRPC, being fenced only means attaching again.
                    if cause.reason != Reason::StreamFenced.name() {
                        self.end(cause.into());
                    }
                    self.leave_ring();
                }
                Ok(response) => self.answer(response, waits),
                Err(_) => self.leave_ring(),
            }
        }
        self.send_through_ring();
        self.ring.is_some()
    }

    fn send_through_ring(&mut self) {
        while let Some(ring) = self.ring.as_ref().filter(|ring| self.queue.has_message() && !ring.is_full()) {
            let write_message = |message: &mut Vec<u8>| {
                self.queue.write_message(message);
                self.queue.has_message()
            };
            if ring.send_batch(write_message).is_err() {
                self.leave_ring();
            }
        }
    }

    /// A gRPC call then takes over, and either goes on or gives the cause.
    fn leave_ring(&mut self) {
        self.ring = None;
        self.wake_sender();
    }

    fn fail_waits(&mut self, cause: &Error) {
        for ticket in self.queue.tickets() {
            ticket.settle(Err(cause.clone()));
        }
        for (_, drain) in self.drains.drain(..) {
            drop(drain.send(Err(cause.clone())));
        }
    }

    fn end(&mut self, cause: Error) {
        let cause = self.ending.get_or_insert(cause).clone();
        self.fail_waits(&cause);
        self.queue = Queue::default();
        self.leave_ring();
    }
}

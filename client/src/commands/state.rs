//! What is kept under the lock of a lease's commands.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use telegpu_graph::{Error, Reason, Result};
use telegpu_proto::command::Reply;
use telegpu_proto::v1::ExecuteResponse;
use telegpu_proto::v1::execute_response::Outcome;
use tokio::sync::oneshot;

use super::queue::Queue;
use super::ticket::WeakTicket;
use crate::connection::PATIENCE;
use crate::same_host::Ring;
use crate::spin::Waits;

/// How long callers wait for a server that has said that it is restarting. Loading its models can take minutes.
const RESTART_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct State {
    pub queue: Queue,
    /// This numbers the gRPC calls that have carried the commands. Only the latest gets any.
    pub call: u64,
    /// While there is a ring, any thread that holds the lock may send and receive through it.
    pub ring: Option<Arc<Ring>>,
    /// This wakes the task that sends.
    pub sender: Option<Waker>,
    /// This wakes the first of the callers who wait for room.
    pub room_waiter: Option<Waker>,
    pub ending: Option<Error>,
    /// This is set while the server has been away for so long that nobody waits for it any more.
    pub outage: Option<Error>,
    /// When the server last said that it is restarting, unless it has been back since.
    pub restart_notice: Option<Instant>,
    /// When the server was last back from a restart.
    pub restart_end: Option<Instant>,
    /// Each of these waits for every answer up to its position.
    pub drains: Vec<(u64, oneshot::Sender<Result<()>>)>,
    /// While this is there, it collects the commands that leave something on the device.
    pub recorded: Option<Vec<WeakTicket>>,
}

impl State {
    pub fn wake_sender(&mut self) {
        if let Some(sender) = self.sender.take() {
            sender.wake();
        }
    }

    fn wake_room_waiter(&mut self) {
        if let Some(waiter) = self.room_waiter.take() {
            waiter.wake();
        }
    }

    pub fn answer(&mut self, response: ExecuteResponse, waits: &Waits) {
        if let Some(entry) = self.queue.take_answered(&response) {
            let outcome = Reply::decode(response.outcome);
            if let (Err(error), Some(extras)) = (&outcome, &entry.extras) {
                tracing::debug!(parent: &extras.span, reason = error.reason().name(), %error, "the command failed");
            }
            entry.ticket.settle(outcome);
            if self.queue.len() == 0 {
                waits.begin_or_end();
            } else if self.ring.is_some() {
                // While replies keep coming, polling spares the server a system call for each.
                waits.end_and_begin();
            }
        }
        self.note_shorter_queue();
    }

    pub fn note_shorter_queue(&mut self) {
        self.wake_room_waiter();
        if !self.drains.is_empty() {
            let oldest = self.queue.tickets().next().map_or(u64::MAX, |ticket| ticket.position());
            for (_, drain) in self.drains.extract_if(.., |(last, _)| *last < oldest) {
                drop(drain.send(Ok(())));
            }
        }
    }

    /// Returns whether the lease may outlive this failure of one of its calls, and takes note if it tells of a restart.
    pub fn may_reconnect_after(&mut self, failure: &Error) -> bool {
        let has_hint = failure.retry_after().is_some();
        let is_just_back = self.restart_end.is_some_and(|end| end.elapsed() < PATIENCE);
        match failure.reason() {
            Reason::Unreachable if has_hint => self.restart_notice = Some(Instant::now()),
            // The server is back, and cannot wake the lease until its admin acts. Callers should hear why.
            Reason::Unreachable if failure.request_id().is_some() => self.restart_notice = None,
            // Only this client knows the lease, so what fences it is one of its own calls, arriving late.
            Reason::Unreachable | Reason::StreamFenced => {}
            // A proxy hands the calls for a server that is down to another one. Their refusals may come after it is back.
            Reason::LeaseNotFound if has_hint && (self.awaits_restart() || is_just_back) => {}
            _ => return false,
        }
        true
    }

    pub fn awaits_restart(&self) -> bool {
        self.restart_notice.is_some_and(|heard| heard.elapsed() < RESTART_PATIENCE)
    }

    pub fn exchange(&mut self, waits: &Waits) -> bool {
        while let Some(reply) = self.ring.as_ref().and_then(|ring| ring.receive().transpose()) {
            match reply {
                Ok(ExecuteResponse { sequence: 0, outcome: Some(Outcome::Error(cause)) }) => {
                    let cause = Error::from(cause);
                    if !self.may_reconnect_after(&cause) {
                        self.end(cause);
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

    pub fn send_through_ring(&mut self) {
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
    pub fn leave_ring(&mut self) {
        self.ring = None;
        self.wake_sender();
    }

    pub fn fail_waits(&mut self, cause: &Error) {
        self.wake_room_waiter();
        for ticket in self.queue.tickets() {
            ticket.settle(Err(cause.clone()));
        }
        for (_, drain) in self.drains.drain(..) {
            drop(drain.send(Err(cause.clone())));
        }
    }

    /// The commands stay in the queue, to be dropped outside the lock.
    pub fn end(&mut self, cause: Error) -> Error {
        let cause = self.ending.get_or_insert(cause.with_lease_lost(true)).clone();
        self.fail_waits(&cause);
        self.leave_ring();
        cause
    }
}

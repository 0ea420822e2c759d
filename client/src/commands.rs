//! The commands of a lease that have not been answered, in order.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use prost::Message;
use telegpu_graph::{Error, Result, Size, refuse};
use telegpu_proto::command::Reply;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::{Command, ExecuteRequest, ExecuteResponse};
use tokio::sync::{SetOnce, mpsc};

use crate::spin::Waits;

/// Room for the sequence numbers around a command.
const ENVELOPE_BYTES: usize = 64;
/// The server keeps replies until they are acknowledged, which the next command usually does.
const ACKNOWLEDGE_AFTER_BYTES: usize = 64 << 10;
const REPLY_OVERHEAD_BYTES: usize = 256;

pub struct Commands {
    max_message_bytes: u64,
    /// Cancellations also go as calls of their own, since the server stops reading a stream whose queue is full.
    cancellations: mpsc::UnboundedSender<u64>,
    state: Mutex<State>,
    pub waits: Waits,
}

#[derive(Default)]
struct State {
    last_sequence: u64,
    unanswered: BTreeMap<u64, Unanswered>,
    ending: Option<Error>,
    outgoing: Outgoing,
}

struct Unanswered {
    kind: Box<Kind>,
    ticket: Ticket,
    is_cancelled: bool,
}

/// What the current call has yet to send.
#[derive(Default)]
struct Outgoing {
    call: u64,
    sent_up_to: u64,
    /// These go ahead of commands that have not been sent.
    urgent: VecDeque<Action>,
    unacknowledged_bytes: usize,
    waker: Option<Waker>,
}

/// A claim on a command's outcome. The first outcome stands.
#[derive(Clone)]
pub struct Ticket {
    pub sequence: u64,
    outcome: Arc<SetOnce<Result<Reply>>>,
}

impl Ticket {
    pub async fn wait(&self) -> Result<Reply> {
        self.outcome.wait().await.clone()
    }

    pub fn settle(&self, outcome: Result<Reply>) {
        drop(self.outcome.set(outcome));
    }
}

impl Outgoing {
    fn wake(&mut self) {
        self.waker.take().into_iter().for_each(Waker::wake);
    }
}

impl Commands {
    pub fn new(max_message_bytes: u64, cancellations: mpsc::UnboundedSender<u64>) -> Arc<Self> {
        Arc::new(Self { max_message_bytes, cancellations, state: Mutex::default(), waits: Waits::default() })
    }

    pub fn submit(&self, kind: Kind) -> Result<Ticket> {
        let bytes = (kind.encoded_len() + ENVELOPE_BYTES) as u64;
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
        state.last_sequence += 1;
        let ticket = Ticket { sequence: state.last_sequence, outcome: Arc::default() };
        state.unanswered.insert(
            ticket.sequence,
            Unanswered { kind: kind.into(), ticket: ticket.clone(), is_cancelled: false },
        );
        state.outgoing.wake();
        if state.unanswered.len() == 1 {
            self.waits.begin_or_end();
        }
        Ok(ticket)
    }

    pub fn cancel(&self, sequence: u64) {
        let state = &mut *self.state.lock();
        if let Some(command) = state.unanswered.get_mut(&sequence)
            && !std::mem::replace(&mut command.is_cancelled, true)
            && sequence <= state.outgoing.sent_up_to
        {
            let _ = self.cancellations.send(sequence);
            state.outgoing.urgent.push_back(Action::CancelSequence(sequence));
            state.outgoing.wake();
        }
    }

    pub fn unanswered(&self) -> usize {
        self.state.lock().unanswered.len()
    }

    /// Of the unanswered commands, less the `newest`.
    pub fn older_tickets(&self, newest: usize) -> Vec<Ticket> {
        self.state
            .lock()
            .unanswered
            .values()
            .rev()
            .skip(newest)
            .map(|command| command.ticket.clone())
            .collect()
    }

    pub fn ending(&self) -> Option<Error> {
        self.state.lock().ending.clone()
    }

    /// Starts over for a new call, with every unanswered command, after the lease's id if it needs that. Returns the call's number.
    pub fn rewind(&self, lease_id: Option<String>) -> u64 {
        let outgoing = &mut self.state.lock().outgoing;
        outgoing.wake();
        *outgoing = Outgoing {
            call: outgoing.call + 1,
            urgent: lease_id.into_iter().map(Action::AttachLeaseId).collect(),
            ..Outgoing::default()
        };
        outgoing.call
    }

    /// The next message for a call, made only when the connection can take it.
    pub fn poll_message(&self, call: u64, context: &Context) -> Poll<Option<ExecuteRequest>> {
        let State { last_sequence, unanswered, ending, outgoing } = &mut *self.state.lock();
        if outgoing.call != call || ending.is_some() {
            return Poll::Ready(None);
        }
        let action = outgoing.urgent.pop_front().or_else(|| {
            let (&sequence, command) = unanswered.range(outgoing.sent_up_to + 1..).next()?;
            outgoing.sent_up_to = sequence;
            outgoing.urgent.extend(command.is_cancelled.then_some(Action::CancelSequence(sequence)));
            Some(Action::Command(Command { sequence, kind: Some((*command.kind).clone()) }))
        });
        if action.is_none() && outgoing.unacknowledged_bytes < ACKNOWLEDGE_AFTER_BYTES {
            outgoing.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        outgoing.unacknowledged_bytes = 0;
        let acknowledged_sequence = unanswered.keys().next().map_or(*last_sequence, |oldest| oldest - 1);
        Poll::Ready(Some(ExecuteRequest { action, acknowledged_sequence }))
    }

    pub fn answer(&self, response: ExecuteResponse) {
        let mut state = self.state.lock();
        state.outgoing.unacknowledged_bytes += response.encoded_len() + REPLY_OVERHEAD_BYTES;
        if state.outgoing.unacknowledged_bytes >= ACKNOWLEDGE_AFTER_BYTES {
            state.outgoing.wake();
        }
        if let Some(command) = state.unanswered.remove(&response.sequence) {
            command.ticket.settle(Reply::decode(response.outcome));
            if state.unanswered.is_empty() {
                self.waits.begin_or_end();
            }
        }
    }

    /// Stops everyone's wait. The commands keep their places, and are cancelled if the server comes back.
    pub fn give_up_waiting(&self, cause: &Error) {
        for command in self.state.lock().unanswered.values_mut() {
            command.is_cancelled = true;
            command.ticket.settle(Err(cause.clone()));
        }
    }

    pub fn end(&self, cause: Error) {
        let mut state = self.state.lock();
        let cause = state.ending.get_or_insert(cause).clone();
        std::mem::take(&mut state.unanswered)
            .into_values()
            .for_each(|command| command.ticket.settle(Err(cause.clone())));
        state.outgoing.wake();
    }
}

//! The unanswered commands in order, and how far the current call has come with sending them.

use std::collections::{BTreeMap, VecDeque};

use prost::Message;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::{ExecuteRequest, ExecuteResponse};

use super::payload::Payload;
use super::ticket::Ticket;

/// The server keeps replies until they are acknowledged, which the next command usually does.
const ACKNOWLEDGE_AFTER_BYTES: usize = 64 << 10;
const REPLY_OVERHEAD_BYTES: usize = 256;

#[derive(Default)]
pub struct Queue {
    last_sequence: u64,
    unanswered: BTreeMap<u64, Unanswered>,
    sent_up_to: u64,
    /// These go ahead of commands that have not been sent.
    urgent: VecDeque<Action>,
    unacknowledged_bytes: usize,
}

struct Unanswered {
    payload: Payload,
    ticket: Ticket,
    is_cancelled: bool,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.unanswered.len()
    }

    pub fn tickets(&self) -> impl DoubleEndedIterator<Item = &Ticket> {
        self.unanswered.values().map(|command| &command.ticket)
    }

    pub fn push(&mut self, payload: Payload) -> Ticket {
        self.last_sequence += 1;
        let ticket = Ticket::new(self.last_sequence);
        self.unanswered
            .insert(ticket.sequence, Unanswered { payload, ticket: ticket.clone(), is_cancelled: false });
        ticket
    }

    /// Says whether the server has to be told now. A command that has not been sent takes its cancellation along.
    pub fn cancel(&mut self, sequence: u64) -> bool {
        let Some(command) = self.unanswered.get_mut(&sequence) else { return false };
        let was_cancelled = std::mem::replace(&mut command.is_cancelled, true);
        let is_urgent = !was_cancelled && sequence <= self.sent_up_to;
        self.urgent.extend(is_urgent.then_some(Action::CancelSequence(sequence)));
        is_urgent
    }

    /// Removes the command that a reply is for. Around a reconnect, a reply may come twice.
    pub fn take_answered(&mut self, response: &ExecuteResponse) -> Option<Ticket> {
        self.unacknowledged_bytes += response.encoded_len() + REPLY_OVERHEAD_BYTES;
        self.unanswered.remove(&response.sequence).map(|command| command.ticket)
    }

    /// Starts over with every unanswered command, after the action that opens the new call.
    pub fn rewind(&mut self, opening: Option<Action>) {
        self.sent_up_to = 0;
        self.urgent = opening.into_iter().collect();
        self.unacknowledged_bytes = 0;
    }

    pub fn has_message(&self) -> bool {
        let has_unsent =
            self.unanswered.last_key_value().is_some_and(|(&newest, _)| newest > self.sent_up_to);
        has_unsent || !self.urgent.is_empty() || self.unacknowledged_bytes >= ACKNOWLEDGE_AFTER_BYTES
    }

    /// Appends the next `ExecuteRequest`. With nothing else to send, that is a bare acknowledgement.
    pub fn write_message(&mut self, message: &mut Vec<u8>) {
        self.unacknowledged_bytes = 0;
        let acknowledged_sequence =
            self.unanswered.keys().next().map_or(self.last_sequence, |oldest| oldest - 1);
        let action = self.urgent.pop_front();
        match self.unanswered.range(self.sent_up_to + 1..).next() {
            Some((&sequence, command)) if action.is_none() => {
                self.sent_up_to = sequence;
                self.urgent.extend(command.is_cancelled.then_some(Action::CancelSequence(sequence)));
                command.payload.write(sequence, acknowledged_sequence, message);
            }
            _ => ExecuteRequest { action, acknowledged_sequence }.encode_raw(message),
        }
    }
}

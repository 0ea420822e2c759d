//! The unanswered commands in order, and how far the current call has come with sending them.
//!
//! Whatever leaves the queue unsent is handed back, to be dropped outside its lock. A transfer owns a function of the
//! caller's, which may own tensors.

use std::collections::{BTreeMap, HashSet, VecDeque};

use prost::Message;
use telegpu_proto::v1::execute_request::Action;
use telegpu_proto::v1::{ExecuteRequest, ExecuteResponse};

use super::entry::{Entry, Extras, Purpose};
use super::payload::Payload;
use super::ticket::Ticket;

/// The server keeps replies until they are acknowledged, which the next command usually does.
const ACKNOWLEDGE_AFTER_BYTES: usize = 64 << 10;
const REPLY_OVERHEAD_BYTES: usize = 256;
/// A sweep looks at this many of the newest commands, which bounds how long it holds the lock.
const SWEPT_COMMANDS: usize = 16_384;

#[derive(Default)]
pub(super) struct Queue {
    last_position: u64,
    last_sequence: u64,
    /// These have never been sent, so the server knows nothing of them.
    unsent: VecDeque<Entry>,
    /// These are keyed by their sequence numbers.
    sent: BTreeMap<u64, Entry>,
    /// The current call has carried the commands up to this sequence number.
    sent_up_to: u64,
    /// These go ahead of commands that have not been sent.
    urgent: VecDeque<Action>,
    unacknowledged_bytes: usize,
    bytes: u64,
    /// Whether a tensor has been freed, or a call dropped, since the last sweep.
    may_have_garbage: bool,
}

pub(super) enum Cancellation {
    /// The command had never been sent, and is gone.
    Withdrawn(Entry),
    /// The server has the command under this sequence number.
    TellServer(u64),
    /// The command is answered, was cancelled before, or will take its cancellation along when it is sent.
    Noted,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.sent.len() + self.unsent.len()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Counts the size of the unanswered commands on the wire. It looks only at the latest, so that its time is bounded.
    pub fn bytes_under_way(&self) -> u64 {
        const LATEST: usize = 256;
        self.sent
            .values()
            .chain(&self.unsent)
            .rev()
            .take(LATEST)
            .map(|entry| entry.payload.bytes as u64)
            .sum()
    }

    pub fn tickets(&self) -> impl DoubleEndedIterator<Item = &Ticket> {
        self.sent.values().chain(&self.unsent).map(|entry| &entry.ticket)
    }

    pub fn push(&mut self, payload: Payload, purpose: Purpose, extras: Option<Box<Extras>>) -> Ticket {
        self.last_position += 1;
        let ticket = Ticket::new(self.last_position);
        let bytes = if let Purpose::Upload { .. } = purpose { 0 } else { payload.bytes as u64 };
        self.bytes += bytes;
        self.unsent.push_back(Entry {
            payload,
            purpose,
            ticket: ticket.clone(),
            bytes,
            is_cancelled: false,
            extras,
        });
        ticket
    }

    fn unsent_index(&self, ticket: &Ticket) -> Option<usize> {
        self.unsent.binary_search_by_key(&ticket.position(), |entry| entry.ticket.position()).ok()
    }

    fn find(&mut self, ticket: &Ticket) -> Option<&mut Entry> {
        match ticket.sequence() {
            0 => self.unsent_index(ticket).map(|index| &mut self.unsent[index]),
            sequence => self.sent.get_mut(&sequence),
        }
    }

    /// Takes note that a tensor has been dropped. If its upload is unanswered, only the queue keeps those bytes now.
    pub fn note_dropped(&mut self, origin: &Ticket) {
        self.may_have_garbage = true;
        self.count_upload(origin);
    }

    /// Counts this command's host memory against the bound from now on, if it is an upload.
    pub fn count_upload(&mut self, ticket: &Ticket) {
        if let Some(entry) = self.find(ticket)
            && let Purpose::Upload { host_bytes } = entry.purpose
        {
            let counted = std::mem::replace(&mut entry.bytes, host_bytes);
            self.bytes += host_bytes - counted;
        }
    }

    pub fn cancel(&mut self, ticket: &Ticket) -> Cancellation {
        self.may_have_garbage = true;
        // A command that makes a tensor must reach the server, so that the tensor holds the error.
        let leaves_no_trace =
            |entry: &Entry| entry.purpose == Purpose::Call && entry.payload.handles().written.is_empty();
        let index = self.unsent_index(ticket).filter(|&index| leaves_no_trace(&self.unsent[index]));
        if let Some(entry) = index.and_then(|index| self.unsent.remove(index)) {
            self.bytes -= entry.bytes;
            return Cancellation::Withdrawn(entry);
        }
        let is_news =
            self.find(ticket).is_some_and(|entry| !std::mem::replace(&mut entry.is_cancelled, true));
        let sequence = ticket.sequence();
        if !is_news || !(1..=self.sent_up_to).contains(&sequence) {
            return Cancellation::Noted;
        }
        self.urgent.push_back(Action::CancelSequence(sequence));
        Cancellation::TellServer(sequence)
    }

    /// Counts the commands that have been sent and those that have been answered, or gives `None` if none waits to be sent.
    pub fn progress(&self) -> Option<u64> {
        (!self.unsent.is_empty()).then(|| 2 * self.last_sequence - self.sent.len() as u64)
    }

    /// Takes out the unsent commands that write only tensors which are freed unread, together with those frees.
    pub fn sweep(&mut self) -> Vec<Entry> {
        if !std::mem::take(&mut self.may_have_garbage) {
            return Vec::new();
        }
        let mut unread = HashSet::new();
        let mut useless = HashSet::new();
        let newest = self.unsent.split_off(self.unsent.len().saturating_sub(SWEPT_COMMANDS));
        for entry in newest.iter().rev() {
            let may_go = match entry.purpose {
                Purpose::FreeTensor { handle, .. } => {
                    unread.insert(handle);
                    continue;
                }
                Purpose::Upload { .. } => true,
                Purpose::Call | Purpose::Write => !entry.ticket.has_clones(),
                Purpose::FreeGraph | Purpose::Lasting => false,
            };
            let handles = entry.payload.handles();
            if may_go && handles.written.iter().all(|handle| unread.contains(handle)) {
                useless.insert(entry.ticket.position());
                continue;
            }
            for handle in handles.read.iter().chain(&handles.written) {
                unread.remove(handle);
            }
        }
        let (garbage, kept): (Vec<_>, Vec<_>) = newest.into_iter().partition(|entry| match entry.purpose {
            Purpose::FreeTensor { origin, .. } => useless.contains(&origin),
            _ => useless.contains(&entry.ticket.position()),
        });
        self.unsent.extend(kept);
        self.bytes -= garbage.iter().map(|entry| entry.bytes).sum::<u64>();
        garbage
    }

    /// Removes the command that a reply is for. Around a reconnect, a reply may come twice.
    pub fn take_answered(&mut self, response: &ExecuteResponse) -> Option<Entry> {
        self.unacknowledged_bytes += response.encoded_len() + REPLY_OVERHEAD_BYTES;
        self.sent.remove(&response.sequence).inspect(|entry| self.bytes -= entry.bytes)
    }

    /// Starts over with every unanswered command, after the action that opens the new call.
    pub fn rewind(&mut self, opening: Option<Action>) {
        self.sent_up_to = 0;
        self.urgent = opening.into_iter().collect();
        self.unacknowledged_bytes = 0;
    }

    pub fn has_message(&self) -> bool {
        !self.unsent.is_empty()
            || !self.urgent.is_empty()
            || self.unacknowledged_bytes >= ACKNOWLEDGE_AFTER_BYTES
            || self.sent.last_key_value().is_some_and(|(&newest, _)| newest > self.sent_up_to)
    }

    /// Appends the next `ExecuteRequest`. With nothing else to send, that is a bare acknowledgement.
    pub fn write_message(&mut self, message: &mut Vec<u8>) {
        self.unacknowledged_bytes = 0;
        let acknowledged_sequence = self.sent.keys().next().map_or(self.last_sequence, |oldest| oldest - 1);
        let action = self.urgent.pop_front();
        let next = if action.is_none() { self.next_to_send() } else { None };
        let Some(entry) = next else {
            return ExecuteRequest { action, acknowledged_sequence }.encode_raw(message);
        };
        entry.write(acknowledged_sequence, message);
        let sequence = entry.ticket.sequence();
        if entry.is_cancelled {
            self.urgent.push_back(Action::CancelSequence(sequence));
        }
        self.sent_up_to = sequence;
    }

    /// Gives the oldest command that must be sent again, or else numbers the oldest unsent one.
    fn next_to_send(&mut self) -> Option<&Entry> {
        if self.sent.last_key_value().is_some_and(|(&newest, _)| newest > self.sent_up_to) {
            return self.sent.range(self.sent_up_to + 1..).next().map(|(_, entry)| entry);
        }
        let mut entry = self.unsent.pop_front()?;
        self.last_sequence += 1;
        entry.ticket.number(self.last_sequence);
        if let Some(on_send) = entry.extras.as_mut().and_then(|extras| extras.on_send.take()) {
            on_send(entry.ticket.clone());
        }
        Some(self.sent.entry(self.last_sequence).or_insert(entry))
    }
}

#[cfg(test)]
mod tests {
    use telegpu_proto::v1::command::Kind;
    use telegpu_proto::v1::operand::Source;
    use telegpu_proto::v1::{BeginUpload, FreeTensorRequest, GemmRequest, Operand};

    use super::*;

    const UPLOAD_BYTES: u64 = 1 << 20;

    impl Queue {
        fn upload(&mut self, handle: u64) -> Ticket {
            let kind = Kind::BeginUpload(BeginUpload { handle, ..Default::default() });
            self.push(kind.into(), Purpose::Upload { host_bytes: UPLOAD_BYTES }, None)
        }

        fn gemm(&mut self, input: u64, output_handle: u64, purpose: Purpose) -> Ticket {
            let a = Some(Operand { source: Some(Source::Handle(input)) });
            self.push(
                Kind::Gemm(GemmRequest { a, output_handle, ..Default::default() }).into(),
                purpose,
                None,
            )
        }

        fn free(&mut self, handle: u64, origin: Ticket) {
            self.note_dropped(&origin);
            let kind = Kind::FreeTensor(FreeTensorRequest { handle, ..Default::default() });
            self.push(kind.into(), Purpose::FreeTensor { handle, origin: origin.position() }, None);
        }

        fn send_all(&mut self) -> Vec<(u64, u64)> {
            while self.has_message() {
                self.write_message(&mut Vec::new());
            }
            self.tickets().map(|ticket| (ticket.position(), ticket.sequence())).collect()
        }
    }

    #[test]
    fn a_call_that_is_dropped_unsent_leaves_no_gap() {
        let mut queue = Queue::default();
        let [_, dropped, making] = [0, 0, 2].map(|output| queue.gemm(1, output, Purpose::Call));
        assert!(matches!(queue.cancel(&dropped), Cancellation::Withdrawn(_)));
        assert!(matches!(queue.cancel(&making), Cancellation::Noted));
        assert_eq!(queue.send_all(), [(1, 1), (3, 2)]);
    }

    #[test]
    fn a_chain_whose_results_are_all_dropped_is_swept_whole() {
        let mut queue = Queue::default();
        let x = queue.upload(1);
        let y = queue.gemm(1, 2, Purpose::Write);
        let call = queue.gemm(2, 0, Purpose::Call);
        assert!(queue.bytes() < UPLOAD_BYTES);
        queue.free(1, x);
        queue.free(2, y);
        assert!(queue.sweep().is_empty() && queue.bytes() > UPLOAD_BYTES);
        queue.cancel(&call);
        assert_eq!((queue.sweep().len(), queue.len(), queue.bytes()), (4, 0, 0));
    }

    #[test]
    fn what_a_live_tensor_or_a_state_needs_stays_and_so_does_the_free_of_a_sent_one() {
        for (output, purpose) in [(9, Purpose::Write), (0, Purpose::Lasting)] {
            let mut queue = Queue::default();
            let sent = queue.upload(1);
            queue.send_all();
            let needed = queue.upload(2);
            queue.gemm(2, output, purpose);
            queue.gemm(2, 1, Purpose::Write);
            queue.free(1, sent);
            queue.free(2, needed);
            assert_eq!(queue.sweep().len(), 1);
            assert_eq!(queue.send_all(), [(1, 1), (2, 2), (3, 3), (5, 4), (6, 5)]);
        }
    }
}

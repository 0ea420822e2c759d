//! A command in the queue, with all that is kept about it.

use telegpu_proto::TraceParent;
use telegpu_proto::envelope::Envelope;
use tokio::time::Instant;
use tracing::Span;

use super::payload::Payload;
use super::ticket::Ticket;

/// What a command is for, which decides whether it may be dropped.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// It is of use only to a caller who awaits it, so it ends with that call.
    Call,
    /// It writes tensors, and is of use while any of those is.
    Write,
    /// It fills a new tensor from this much host memory, which is the caller's own until the tensor is dropped.
    Upload {
        host_bytes: u64,
    },
    /// It frees the tensor that the command at the position `origin` has made.
    FreeTensor {
        handle: u64,
        origin: u64,
    },
    FreeGraph,
    /// It makes or changes a graph, or a graph's state.
    Lasting,
}

/// This runs when its command is first sent, under the queue's lock.
pub type OnSend = Box<dyn FnOnce(Ticket) + Send>;

pub(super) struct Entry {
    pub payload: Payload,
    pub purpose: Purpose,
    pub ticket: Ticket,
    /// The host memory that it is charged against the queue's bound.
    pub bytes: u64,
    pub is_cancelled: bool,
    pub extras: Option<Box<Extras>>,
}

/// What most commands do without.
pub(super) struct Extras {
    pub deadline: Option<Instant>,
    pub trace: Option<TraceParent>,
    /// It lasts until the command is answered.
    pub span: Span,
    pub on_send: Option<OnSend>,
}

impl Extras {
    pub fn boxed_if_any(self) -> Option<Box<Self>> {
        let Self { deadline, trace, span, on_send } = &self;
        let has_any = deadline.is_some() || trace.is_some() || !span.is_disabled() || on_send.is_some();
        has_any.then(|| Box::new(self))
    }
}

impl Entry {
    /// Appends the `ExecuteRequest` that carries this command.
    pub fn write(&self, acknowledged_sequence: u64, message: &mut Vec<u8>) {
        let mut envelope =
            Envelope { sequence: self.ticket.sequence(), acknowledged_sequence, ..Envelope::default() };
        if let Some(extras) = &self.extras {
            let left =
                |deadline: Instant| deadline.saturating_duration_since(Instant::now()).as_micros() as u64;
            // A timeout of 0 would mean none.
            envelope.timeout_us = extras.deadline.map_or(0, |deadline| left(deadline).max(1));
            envelope.trace = extras.trace;
        }
        self.payload.write(&envelope, message);
    }
}

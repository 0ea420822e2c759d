//! A claim on a command's outcome.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use telegpu_graph::Result;
use telegpu_proto::command::Reply;
use tokio::sync::SetOnce;

/// Clones share the outcome, and the first outcome stands.
#[derive(Clone)]
pub struct Ticket(Arc<Shared>);

/// Finds a ticket again for as long as somebody else holds it.
pub struct WeakTicket(Weak<Shared>);

struct Shared {
    position: u64,
    /// This is 0 until the command is first sent. So one that is withdrawn before then leaves no gap.
    sequence: AtomicU64,
    outcome: SetOnce<Result<Reply>>,
}

impl Ticket {
    pub(super) fn new(position: u64) -> Self {
        Self(Arc::new(Shared { position, sequence: 0.into(), outcome: SetOnce::new() }))
    }

    /// The command's place among all that were queued.
    pub fn position(&self) -> u64 {
        self.0.position
    }

    /// The number by which the server knows the command, once it has been sent.
    pub fn sequence(&self) -> u64 {
        self.0.sequence.load(Relaxed)
    }

    pub(super) fn number(&self, sequence: u64) {
        self.0.sequence.store(sequence, Relaxed);
    }

    /// Sleeps until the outcome is there. `Commands::wait` is quicker for a reply that is due soon.
    pub async fn wait(&self) -> Result<Reply> {
        self.0.outcome.wait().await.clone()
    }

    pub fn is_settled(&self) -> bool {
        self.0.outcome.initialized()
    }

    pub fn settle(&self, outcome: Result<Reply>) {
        drop(self.0.outcome.set(outcome));
    }

    pub(super) fn has_clones(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(super) fn downgrade(&self) -> WeakTicket {
        WeakTicket(Arc::downgrade(&self.0))
    }
}

impl WeakTicket {
    pub fn upgrade(&self) -> Option<Ticket> {
        self.0.upgrade().map(Ticket)
    }
}

//! A claim on a command's outcome.

use std::sync::Arc;

use telegpu_graph::Result;
use telegpu_proto::command::Reply;
use tokio::sync::SetOnce;

/// Clones share the outcome, and the first outcome stands.
#[derive(Clone)]
pub struct Ticket {
    pub sequence: u64,
    outcome: Arc<SetOnce<Result<Reply>>>,
}

impl Ticket {
    pub(super) fn new(sequence: u64) -> Self {
        Self { sequence, outcome: Arc::default() }
    }

    /// Sleeps until the outcome is there. `Commands::wait` is quicker for a reply that is due soon.
    pub async fn wait(&self) -> Result<Reply> {
        self.outcome.wait().await.clone()
    }

    pub fn is_settled(&self) -> bool {
        self.outcome.initialized()
    }

    pub fn settle(&self, outcome: Result<Reply>) {
        drop(self.outcome.set(outcome));
    }
}

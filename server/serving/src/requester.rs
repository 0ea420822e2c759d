//! What one user's requests to models need.

use std::sync::Arc;

use telegpu_graph::Result;
use telegpu_runtime::leases::{Background, Backlog};
use telegpu_runtime::users::User;

#[derive(Clone)]
pub struct Requester {
    pub user: User,
    pub backlog: Arc<Backlog>,
    pub background: Background,
}

impl Requester {
    /// Runs large work on a background thread, so that it holds up no connection. Small work takes less time than
    /// waking a thread does, and runs here.
    pub async fn compute<T: Send + 'static>(
        &self,
        is_large: bool,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if is_large { Box::pin(self.background.clone().run(async { work() })).await? } else { work() }
    }
}

//! On whose behalf work is sent to a device.

use telegpu_graph::{Reason, Result};
use tokio::sync::{Mutex, watch};
use tokio_util::sync::CancellationToken;

use crate::users::User;

pub struct Caller {
    pub user: User,
    /// Whether a client is attached to the command stream to hear the reply. It is `None` for a unary call.
    presence: Option<watch::Receiver<bool>>,
    /// Each user's fraction of the bill, if the work is a batch. The fractions add up to 1.
    pub shares: Vec<(User, f64)>,
    /// This is held while a run must not be broken off.
    pub(super) unbroken: Mutex<()>,
}

impl Caller {
    /// Makes a caller that has no command stream, and so always counts as present.
    pub fn of(user: &User) -> Self {
        Self { user: user.clone(), presence: None, shares: Vec::new(), unbroken: Mutex::default() }
    }

    pub fn on_stream(user: &User, presence: watch::Receiver<bool>) -> Self {
        Self { presence: Some(presence), ..Self::of(user) }
    }

    /// Runs work that sends for this caller, until it is cancelled at a point where it may stop.
    pub async fn until_cancelled<T>(
        &self,
        cancel: &CancellationToken,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let stop = async {
            cancel.cancelled().await;
            self.unbroken.lock().await
        };
        let outcome = match cancel.is_cancelled() {
            true => None,
            false => tokio::select! {
                biased;
                outcome = work => Some(outcome),
                _ = stop => None,
            },
        };
        outcome.unwrap_or_else(|| Err(Reason::Cancelled.error("the command was cancelled")))
    }

    pub(super) fn is_present(&self) -> bool {
        self.presence.as_ref().is_none_or(|presence| *presence.borrow())
    }

    pub(super) async fn until_present(&self) {
        if let Some(presence) = self.presence.as_ref().filter(|presence| !*presence.borrow()) {
            drop(Box::pin(presence.clone().wait_for(|&is_present| is_present)).await);
        }
    }
}

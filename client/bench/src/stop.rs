//! Stopping early, with a report of what was measured.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::SetOnce;

/// Tells all of a run's tasks to stop early. Of several causes, it keeps the first.
#[derive(Clone, Default)]
pub struct StopSignal(Arc<SetOnce<(Instant, Cause)>>);

enum Cause {
    Interrupt,
    Failure(String),
}

impl StopSignal {
    /// Makes a signal that is raised when `interrupt` completes.
    pub fn on(interrupt: impl Future<Output = ()> + Send + 'static) -> Self {
        let signal = Self::default();
        let raised = signal.clone();
        tokio::spawn(async move {
            interrupt.await;
            raised.set(Cause::Interrupt);
        });
        signal
    }

    pub fn fail(&self, why: String) {
        self.set(Cause::Failure(why));
    }

    fn set(&self, cause: Cause) {
        drop(self.0.set((Instant::now(), cause)));
    }

    pub async fn wait(&self) -> Instant {
        self.0.wait().await.0
    }

    pub fn time(&self) -> Option<Instant> {
        self.0.get().map(|(time, _)| *time)
    }

    pub fn is_interrupt(&self) -> bool {
        matches!(self.0.get(), Some((_, Cause::Interrupt)))
    }

    pub fn failure(&self) -> Option<&str> {
        if let Some((_, Cause::Failure(why))) = self.0.get() { Some(why) } else { None }
    }
}

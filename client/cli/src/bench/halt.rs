//! Stopping early, with a report of what was measured.

use std::sync::Arc;
use std::time::Instant;

use tokio::sync::SetOnce;

use crate::remote::{exit_interrupted, stop_signal};

/// The first cause stands.
#[derive(Clone, Default)]
pub struct Halt(Arc<SetOnce<(Instant, Cause)>>);

enum Cause {
    Interrupt,
    Failure(String),
}

impl Halt {
    /// The first signal halts, and the second ends the program.
    pub fn on_signals() -> Self {
        let halt = Self::default();
        let shared = halt.clone();
        tokio::spawn(async move {
            if stop_signal().await.is_ok() {
                shared.set(Cause::Interrupt);
                if stop_signal().await.is_ok() {
                    exit_interrupted();
                }
            }
        });
        halt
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

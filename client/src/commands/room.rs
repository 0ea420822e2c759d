//! The bound on a lease's queue. An awaited call waits for room, and any other is refused.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use telegpu_graph::{Reason, Result, Size};
use tokio::sync::MutexGuard;

use super::Commands;
use super::state::State;

/// A command that brings no more than this takes about as much without it, so only the count of commands bounds it.
const FEW_BYTES: u64 = 256;
const RETRY_AFTER: Duration = Duration::from_millis(10);

/// Each operation is checked once, before its first command, so the last one in may pass the bound.
#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub commands: usize,
    pub bytes: u64,
}

impl Default for Bound {
    fn default() -> Self {
        Self { commands: 1_000_000, bytes: 256 << 20 }
    }
}

impl Commands {
    fn is_full(&self, state: &State, host_bytes: u64) -> bool {
        let Bound { commands, bytes } = self.settings.bound;
        let is_over =
            state.queue.len() >= commands || (host_bytes > FEW_BYTES && state.queue.bytes() >= bytes);
        is_over && state.queue.len() > 0 && state.ending.is_none()
    }

    /// Fails if there is no room for an operation that brings this much host memory.
    pub fn check_room(&self, host_bytes: u64) -> Result<()> {
        let state = self.state.lock();
        if !self.is_full(&state, host_bytes) {
            return Ok(());
        }
        let Bound { commands, bytes } = self.settings.bound;
        let full = || {
            Reason::QueueFull.error(format!(
                "this client has {} unanswered commands with {}, and its bounds are {commands} and {}; await \
                 Client::room first, or raise Options::max_queued_commands or max_queued_bytes",
                state.queue.len(),
                Size(state.queue.bytes()),
                Size(bytes)
            ))
        };
        Err(state.outage.clone().unwrap_or_else(|| full().with_retry_after(RETRY_AFTER)))
    }

    /// Says whether a caller can go ahead without passing one who waits.
    pub fn has_room(&self, host_bytes: u64) -> bool {
        let state = self.state.lock();
        !self.is_full(&state, host_bytes) && (host_bytes <= FEW_BYTES || self.turnstile.try_lock().is_ok())
    }

    /// Waits for room, behind the callers who came earlier. The next waits until the guard is dropped.
    pub async fn room(&self, host_bytes: u64) -> Result<MutexGuard<'_, ()>> {
        let turn = self.turnstile.lock().await;
        let room = poll_fn(|context| {
            let mut state = self.state.lock();
            if !self.is_full(&state, host_bytes) {
                return Poll::Ready(Ok(()));
            }
            state.room_waiter = Some(context.waker().clone());
            state.outage.clone().map_or(Poll::Pending, |cause| Poll::Ready(Err(cause)))
        });
        room.await.map(|()| turn)
    }
}

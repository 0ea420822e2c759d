//! Makes a transfer's call again if it did not reach its command, as around a restart of the server.
//!
//! That is safe whatever became of the first call. If it did move bytes, the server refuses the second.

use std::time::{Duration, Instant};

use telegpu_graph::{Error, Reason, Result};

use crate::commands::Commands;
use crate::connection::PATIENCE;

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Retry<'a> {
    commands: &'a Commands,
    first_failure: Option<(Instant, Error)>,
    pause: Duration,
}

impl<'a> Retry<'a> {
    pub fn new(commands: &'a Commands) -> Self {
        Self { commands, first_failure: None, pause: SHORTEST_PAUSE }
    }

    /// Waits until it is time for the next attempt, or returns the error to give up with.
    pub async fn after(&mut self, failure: Error) -> Result<()> {
        // A shared region is not found once its lease has been dormant.
        let may_pass =
            self.commands.may_reconnect_after(&failure) || failure.reason() == Reason::HandleNotFound;
        let (since, first) = self.first_failure.get_or_insert_with(|| (Instant::now(), failure.clone()));
        if self.commands.awaits_restart() {
            *since = Instant::now();
        }
        match failure.reason() {
            Reason::InvalidRequest | Reason::TransferNotFound => return Err(first.clone()),
            _ if !may_pass || since.elapsed() > PATIENCE => return Err(failure),
            _ => {}
        }
        tokio::time::sleep(self.pause).await;
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        Ok(())
    }
}

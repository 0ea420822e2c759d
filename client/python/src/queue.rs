//! Waiting for the commands in a lease's queue.

use pyo3::prelude::*;
use telegpu_client::{Client, Pending};

use crate::engine::Engine;
use crate::error::{Failure, Result};

/// A loop that queues faster than the device works waits here, so that its commands do not fill the memory.
const MAX_QUEUED: usize = 2048;

pub fn limit_queue(py: Python, client: &Client, engine: &Engine) -> Result<()> {
    if client.queued() > MAX_QUEUED {
        engine.wait(py, client.drain(MAX_QUEUED / 2))?;
    }
    // Another thread may take the room before this one has the GIL again.
    while client.check_room().is_err() {
        engine.wait(py, client.room())?;
    }
    Ok(())
}

/// Waits for a command's outcome. Ctrl-C withdraws the command.
pub fn finish<T: Send>(py: Python, engine: &Engine, mut pending: Pending<T>) -> Result<T> {
    let outcome = engine.wait(py, &mut pending);
    if let Err(Failure::Python(_)) = outcome {
        pending.cancel();
    }
    outcome
}

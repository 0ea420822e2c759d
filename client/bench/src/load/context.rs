//! What the callers of a run are given.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::plan::Load;
use crate::check::Checks;
use crate::script::Script;
use crate::stop::StopSignal;

/// What all the callers of a run share.
pub struct RunContext {
    pub load: Load,
    pub script: Arc<Script>,
    pub stop: StopSignal,
    pub checks: Mutex<Checks>,
}

/// The warm-up, or the measurement. Each begins and ends with nothing in flight.
#[derive(Clone, Copy)]
pub struct Phase {
    pub start: Instant,
    pub duration: Duration,
    /// It ends sooner once this many requests have been sent and answered.
    pub requests: Option<u64>,
    /// How long requests may still be sent after its end, if they were due before.
    pub catch_up: Duration,
}

//! The load of one run, with every default settled.

use std::time::Duration;

use telegpu_files::UsageError;

use super::flags::{Arrivals, LoadFlags};
use crate::script::Script;
use crate::target::Target;
use crate::values::LONGEST_TIME;

const USUAL_DURATION: Duration = Duration::from_secs(5);
const LONGEST_USUAL_WARMUP: Duration = Duration::from_secs(1);
/// Even random arrivals are never further apart than this many mean gaps.
const LONGEST_GAP: f64 = 30.0;
const MAX_IN_FLIGHT: usize = 1 << 20;
const MAX_THREADS: usize = 1024;
/// An open loop's default depth stays within these, for a client and for all together.
const OPEN_DEPTH: usize = 128;
const OPEN_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    /// A request is due when its client has room for it.
    Closed,
    Constant(f64),
    Poisson(f64),
    /// Each request is due at the time that the replay file gives.
    Replayed,
}

#[derive(Clone, Copy)]
pub struct Load {
    pub pace: Pace,
    pub topology: Topology,
    pub depth: usize,
    pub is_independent: bool,
    pub duration: Duration,
    pub requests: Option<u64>,
    pub timeout: Option<Duration>,
    pub warmup: Duration,
    pub drain: Duration,
    pub spin: Duration,
    pub check_every: Option<Duration>,
    pub seed: u64,
}

/// How many clients, connections and threads a run has. Clients take the connections in turn, and connections the
/// threads.
#[derive(Clone, Copy)]
pub struct Topology {
    pub clients: usize,
    pub connections: usize,
    pub threads: usize,
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

impl LoadFlags {
    pub fn topology(&self, target: &Target) -> Result<Topology, UsageError> {
        let tokens = target.tokens();
        let clients = self.clients.or(self.connections).unwrap_or(tokens.max(1));
        let connections = self.connections.unwrap_or(clients);
        let threads = self.threads.unwrap_or((cores() / 2).clamp(1, MAX_THREADS).min(connections));
        let problem = if connections > clients {
            format!(
                "--connections {connections} would leave some unused by {clients} clients; raise --clients"
            )
        } else if tokens > connections {
            format!(
                "{tokens} tokens need a connection each, not {connections}; raise --clients and --connections"
            )
        } else if threads > connections.min(MAX_THREADS) {
            format!(
                "--threads is {threads}, and can be {} at most here, as each needs a connection",
                connections.min(MAX_THREADS)
            )
        } else if clients.saturating_mul(self.depth.unwrap_or(1)) > MAX_IN_FLIGHT {
            format!("more than {MAX_IN_FLIGHT} requests would be in flight; lower --clients or --depth")
        } else {
            return Ok(Topology { clients, connections, threads });
        };
        Err(UsageError(problem))
    }
}

impl Load {
    pub fn new(flags: &LoadFlags, script: &Script, target: &Target) -> Result<Self, UsageError> {
        let topology = flags.topology(target)?;
        let pace = match (flags.rate, flags.arrivals) {
            (Some(rate), Some(Arrivals::Poisson)) => Pace::Poisson(rate),
            (Some(rate), _) => Pace::Constant(rate),
            (None, _) if script.times.is_empty() => Pace::Closed,
            (None, _) => Pace::Replayed,
        };
        let affordable =
            MAX_IN_FLIGHT.min((OPEN_BYTES / script.cases[script.heaviest()].bytes.max(1)) as usize);
        let usual_depth =
            if pace == Pace::Closed { 1 } else { (affordable / topology.clients).clamp(1, OPEN_DEPTH) };
        // A request that is due at the very end is no part of a run.
        let length =
            script.times.last().map(|&last| Duration::from_secs_f64(last) + Duration::from_millis(1));
        let usual_duration = if flags.requests.is_some() { LONGEST_TIME } else { USUAL_DURATION };
        let duration = flags.duration.into_iter().chain(length).min().unwrap_or(usual_duration);
        Ok(Self {
            pace,
            topology,
            depth: flags.depth.unwrap_or(usual_depth),
            is_independent: flags.independent,
            duration,
            requests: flags.requests,
            timeout: flags.timeout,
            warmup: flags.warmup.unwrap_or(LONGEST_USUAL_WARMUP.min(duration / 5)),
            drain: flags.drain,
            // With few cores, a polling thread takes one from the server.
            spin: flags.spin.unwrap_or(if cores() < 4 { Duration::ZERO } else { Duration::MAX }),
            check_every: (!flags.no_check).then_some(flags.check_every),
            seed: flags.seed,
        })
    }

    /// Says how long a run may go without a success, if no duration ends it.
    pub fn patience(&self) -> Option<Duration> {
        let gap = match self.pace {
            Pace::Constant(rate) | Pace::Poisson(rate) => Duration::from_secs_f64(LONGEST_GAP / rate),
            Pace::Closed | Pace::Replayed => Duration::ZERO,
        };
        (self.duration == LONGEST_TIME).then(|| self.drain + gap)
    }
}

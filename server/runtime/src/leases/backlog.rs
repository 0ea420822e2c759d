//! A bound on commands that have been taken but not answered.
//!
//! A lease has a bound of its own within its user's, so that one which stalls holds up no other.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use telegpu_graph::{Reason, Result, Size};

use crate::settings::Limits;
use crate::users::{Allowance, User};

const SHORTEST_HINT: Duration = Duration::from_millis(10);
const LONGEST_HINT: Duration = Duration::from_secs(5);

/// Counts a lease's unanswered commands and their bytes. A command's size is only known once it is checked,
/// so the last one in may exceed the limit.
pub struct Backlog {
    /// The allowances for commands and for bytes, first the lease's pair and then the user's.
    levels: [[Arc<Allowance>; 2]; 2],
    /// How long the most recently finished command was in the backlog. The hint for a retry is based on it.
    latest_microseconds: AtomicU64,
}

/// Counts one command in a backlog until it is dropped.
pub struct Charge {
    backlog: Arc<Backlog>,
    since: Instant,
    bytes: u64,
}

impl Backlog {
    pub fn new(limits: &Limits, user: &User) -> Arc<Self> {
        let own: [Arc<Allowance>; 2] = Default::default();
        own[0].set_limit(limits.max_queued_commands.get() as u64);
        own[1].set_limit(limits.max_queued_bytes);
        let users = [user.quotas.queued_commands.clone(), user.quotas.queued_bytes.clone()];
        Arc::new(Self { levels: [own, users], latest_microseconds: 0.into() })
    }

    pub fn commands(&self) -> u64 {
        self.levels[0][0].used()
    }

    pub fn bytes(&self) -> u64 {
        self.levels[0][1].used()
    }

    pub fn is_full(&self) -> bool {
        self.levels.iter().flatten().any(|allowance| !allowance.has_room(1))
    }

    pub async fn room(&self) {
        for allowance in self.levels.iter().flatten() {
            allowance.room(1).await;
        }
    }

    pub fn refuse_if_full(&self) -> Result<()> {
        let Some([commands, bytes]) =
            self.levels.iter().find(|level| level.iter().any(|allowance| !allowance.make_room(1)))
        else {
            return Ok(());
        };
        // About half of the waiting commands should have finished after this time.
        let hint = Duration::from_micros(self.latest_microseconds.load(Relaxed) / 2)
            .clamp(SHORTEST_HINT, LONGEST_HINT);
        let problem = format!(
            "{} commands with {} are waiting, and the limits are {} and {}; try again in {hint:.0?}",
            commands.used(),
            Size(bytes.used()),
            commands.limit(),
            Size(bytes.limit())
        );
        Err(Reason::QueueFull.error(problem).with_retry_after(hint))
    }

    pub fn charge(self: &Arc<Self>, bytes: u64) -> Arc<Charge> {
        for [commands, size] in &self.levels {
            commands.add(1);
            size.add(bytes);
        }
        Arc::new(Charge { backlog: self.clone(), since: Instant::now(), bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.backlog.latest_microseconds.store(self.since.elapsed().as_micros() as u64, Relaxed);
        for [commands, size] in &self.backlog.levels {
            commands.remove(1);
            size.remove(self.bytes);
        }
    }
}

//! Finds what each task must wait for, so that the others can be parallel branches.

use foldhash::HashMap;

use crate::ir::{LANES, Place, Segment};

/// A step that moves this many bytes fills the device. Running two side by side would only need memory for both.
const LARGE_STEP_BYTES: f64 = (64 << 20) as f64;

/// For each lane, the latest task that is known to have finished, counted from 1.
#[derive(Clone, Copy, Default)]
pub(super) struct VectorClock([u32; LANES]);

impl VectorClock {
    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, theirs)| *own = theirs.max(*own));
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).all(|(&own, theirs)| own >= theirs)
    }
}

#[derive(Clone, Default)]
struct History {
    writers: VectorClock,
    users: VectorClock,
}

/// Starts from the ordering edges in each task's `after`. Returns each task's clock once it has finished.
pub(super) fn run(whole: &mut Segment) -> Vec<VectorClock> {
    let mut clocks = vec![VectorClock::default(); whole.setup];
    clocks.reserve_exact(whole.body().len());
    let mut histories: HashMap<Place, History> = HashMap::default();
    let mut tails = [0; LANES];
    let mut latest_large = VectorClock::default();
    for task in &mut whole.tasks[whole.setup..] {
        let places = task.step.places();
        let is_large = task.step.bytes_moved().is_some_and(|bytes| bytes >= LARGE_STEP_BYTES);
        let mut clock = if is_large { latest_large } else { VectorClock::default() };
        task.after.iter().for_each(|&earlier| clock.join(&clocks[earlier]));
        for &(ref place, is_written) in &places {
            let history = histories.entry(*place).or_default();
            clock.join(if is_written { &history.users } else { &history.writers });
        }

        // A lane that it has to wait for anyway, else an empty one, else the one that was used longest ago.
        let free_lane =
            (0..LANES).rev().filter(|&lane| clock.0[lane] == tails[lane]).max_by_key(|&lane| tails[lane]);
        task.lane = free_lane.unwrap_or_else(|| (0..LANES).min_by_key(|&lane| tails[lane]).unwrap_or(0));
        if free_lane.is_none() {
            clock.join(&clocks[tails[task.lane] as usize - 1]);
        }
        task.after = direct_predecessors(&clock, &clocks);

        tails[task.lane] = clocks.len() as u32 + 1;
        clock.0[task.lane] = tails[task.lane];
        clocks.push(clock);
        if is_large {
            latest_large = clock;
        }
        for &(ref place, is_written) in &places {
            let history = histories.entry(*place).or_default();
            history.users.join(&clock);
            if is_written {
                history.writers.join(&clock);
            }
        }
    }
    clocks
}

/// Leaves out those that another one already waits for.
fn direct_predecessors(clock: &VectorClock, clocks: &[VectorClock]) -> Vec<usize> {
    let latest = || clock.0.iter().filter_map(|&number| (number as usize).checked_sub(1));
    let mut direct = Vec::from_iter(
        latest().filter(|&task| !latest().any(|other| other != task && clocks[other].covers(&clocks[task]))),
    );
    direct.sort();
    direct
}

//! Finds what each task must wait for, so that the others can be parallel branches.

use super::{Place, Plan};

/// The most branches that run side by side. Each needs a workspace and scratch of its own.
pub const LANES: usize = 8;

/// For each lane, the latest task that is known to have finished, counted from 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Clock([u32; LANES]);

impl Clock {
    pub fn join(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, theirs)| *own = theirs.max(*own));
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).all(|(&own, theirs)| own >= theirs)
    }
}

#[derive(Clone, Default)]
struct History {
    writers: Clock,
    users: Clock,
}

/// Starts from the ordering edges in each task's `after`. Returns each task's clock once it has finished.
pub(super) fn run(plan: &mut Plan, inputs: usize) -> Vec<Clock> {
    let mut clocks = vec![Clock::default(); plan.setup];
    clocks.reserve_exact(plan.body().len());
    let (scratch, outputs) = (plan.scratch_bytes.len(), plan.outputs.len());
    let mut histories = vec![History::default(); scratch + outputs + inputs];
    let slot = |place: &Place| match *place {
        Place::Scratch(index) => index,
        Place::Output(index) => scratch + index,
        Place::Input(index) => scratch + outputs + index,
    };
    let mut tails = [0; LANES];
    for task in &mut plan.tasks[plan.setup..] {
        let mut clock = Clock::default();
        task.after.iter().for_each(|&earlier| clock.join(&clocks[earlier]));
        for (place, is_written) in task.step.places() {
            let history = &histories[slot(place)];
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
        for (place, is_written) in task.step.places() {
            let history = &mut histories[slot(place)];
            history.users.join(&clock);
            if is_written {
                history.writers.join(&clock);
            }
        }
    }
    clocks
}

/// Leaves out those that another one already waits for.
fn direct_predecessors(clock: &Clock, clocks: &[Clock]) -> Vec<usize> {
    let latest = || clock.0.iter().filter_map(|&number| (number as usize).checked_sub(1));
    let mut direct = Vec::from_iter(
        latest().filter(|&task| !latest().any(|other| other != task && clocks[other].covers(&clocks[task]))),
    );
    direct.sort();
    direct
}

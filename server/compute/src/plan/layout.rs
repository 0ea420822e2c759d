//! Lets values share a scratch buffer, where that makes no branch wait for another.

use std::collections::BTreeSet;

use super::schedule::Clock;
use super::{Place, Plan};

/// How many idle buffers are looked at on each side of the wanted size.
const CANDIDATES: usize = 16;

#[derive(Default)]
struct Buffers {
    sizes: Vec<u64>,
    /// Every task that has used each.
    users: Vec<Clock>,
    idle: BTreeSet<(u64, usize)>,
}

pub(super) fn reuse_scratch(plan: &mut Plan, clocks: &[Clock]) {
    let needed = std::mem::take(&mut plan.scratch_bytes);
    let mut last_use = vec![0; needed.len()];
    for (position, task) in plan.tasks.iter_mut().enumerate() {
        // Constants must outlast every launch.
        let until = if position < plan.setup { usize::MAX } else { position };
        scratch_indices(task).for_each(|value| last_use[*value] = until.max(last_use[*value]));
    }

    let (mut buffers, mut buffer_of) = (Buffers::default(), vec![None; needed.len()]);
    for (position, (task, clock)) in plan.tasks.iter_mut().zip(clocks).enumerate() {
        let mut ended = Vec::new();
        for index in scratch_indices(task) {
            let value = *index;
            *index = *buffer_of[value].get_or_insert_with(|| buffers.take(needed[value], clock));
            buffers.users[*index].join(clock);
            ended.extend((last_use[value] == position).then_some(*index));
        }
        buffers.idle.extend(ended.into_iter().map(|buffer| (buffers.sizes[buffer], buffer)));
    }
    plan.scratch_bytes = buffers.sizes;
}

fn scratch_indices(task: &mut super::Task) -> impl Iterator<Item = &mut usize> {
    task.step
        .places_mut()
        .filter_map(|(place, _)| if let Place::Scratch(index) = place { Some(index) } else { None })
}

impl Buffers {
    /// The smallest idle buffer that is large enough, else the largest one, grown, else a new one.
    fn take(&mut self, bytes: u64, now: &Clock) -> usize {
        let (larger, smaller) = (self.idle.range((bytes, 0)..), self.idle.range(..(bytes, 0)).rev());
        let found = larger
            .take(CANDIDATES)
            .chain(smaller.take(CANDIDATES))
            .find(|&&(_, buffer)| now.covers(&self.users[buffer]));
        let Some(&(size, buffer)) = found else {
            self.sizes.push(bytes);
            self.users.push(Clock::default());
            return self.sizes.len() - 1;
        };
        self.idle.remove(&(size, buffer));
        self.sizes[buffer] = size.max(bytes);
        buffer
    }
}

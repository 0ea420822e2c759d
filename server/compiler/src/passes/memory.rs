//! Lets values share a scratch buffer, where that makes no branch wait for another.

use std::collections::BTreeSet;

use super::schedule::VectorClock;
use crate::ir::{Place, Segment};

/// How many idle buffers are looked at on each side of the wanted size.
const CANDIDATES: usize = 16;
/// A buffer may be this many times as large as its value, and this many bytes more. A small value that lives long would
/// otherwise keep a large buffer from the next large value.
const MOST_OVERSIZE: u64 = 4;
const SPARE_BYTES: u64 = 64 << 10;

#[derive(Default)]
struct Buffers {
    sizes: Vec<u64>,
    /// Every task that has used each.
    users: Vec<VectorClock>,
    idle: BTreeSet<(u64, usize)>,
}

/// `needed` has the size of each value. Returns the size of each buffer.
pub(super) fn reuse_scratch(whole: &mut Segment, needed: &[u64], clocks: &[VectorClock]) -> Vec<u64> {
    let mut last_use = vec![0; needed.len()];
    for (position, task) in whole.tasks.iter().enumerate() {
        // Constants must outlast every launch.
        let until = if position < whole.setup { usize::MAX } else { position };
        for (place, _) in task.step.places() {
            if let Place::Scratch(value) = place {
                last_use[value] = until.max(last_use[value]);
            }
        }
    }

    let mut buffers = Buffers::default();
    let mut buffer_of = vec![None; needed.len()];
    for (position, (task, clock)) in whole.tasks.iter_mut().zip(clocks).enumerate() {
        let mut ended = Vec::new();
        task.step.change_places(|place| {
            let Place::Scratch(index) = place else { return };
            let value = *index;
            *index = *buffer_of[value].get_or_insert_with(|| buffers.take(needed[value], clock));
            buffers.users[*index].join(clock);
            ended.extend((last_use[value] == position).then_some(*index));
        });
        buffers.idle.extend(ended.into_iter().map(|buffer| (buffers.sizes[buffer], buffer)));
    }
    buffers.sizes
}

impl Buffers {
    /// Takes the smallest idle buffer that fits, else grows the largest one that is too small, else makes a new one.
    fn take(&mut self, bytes: u64, now: &VectorClock) -> usize {
        let largest_fit = bytes.saturating_mul(MOST_OVERSIZE).saturating_add(SPARE_BYTES);
        let larger = self.idle.range((bytes, 0)..=(largest_fit, usize::MAX));
        let smaller = self.idle.range(..(bytes, 0)).rev();
        let found = larger
            .take(CANDIDATES)
            .chain(smaller.take(CANDIDATES))
            .find(|&&(_, buffer)| now.covers(&self.users[buffer]));
        let Some(&(size, buffer)) = found else {
            self.sizes.push(bytes);
            self.users.push(VectorClock::default());
            return self.sizes.len() - 1;
        };
        self.idle.remove(&(size, buffer));
        self.sizes[buffer] = size.max(bytes);
        buffer
    }
}

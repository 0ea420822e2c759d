//! Cuts a long plan into segments. Between two, another user can have a turn, and the worker can load or capture one
//! without keeping anybody waiting for long.

use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::device::Rates;
use telegpu_graph::ops::Cost;

use crate::ir::{Plan, Segment};

/// Only a single step makes a segment longer.
const SEGMENT: Duration = Duration::from_millis(1);
/// Capturing and instantiating this many steps keeps the worker for about 2 ms.
const MOST_STEPS: usize = 192;
/// A shorter plan stays whole, since two of its segments would be on the device at once anyway.
const SHORTEST_CUT_PLAN: Duration = Duration::from_millis(2);

impl Plan {
    /// Cuts the plan to suit a device of these rates.
    pub fn cut(mut self, rates: &Rates) -> Self {
        if self.segments.iter().any(|segment| segment.estimate(rates) > SHORTEST_CUT_PLAN) {
            let segments =
                self.segments.into_iter().flat_map(|segment| cut(Arc::unwrap_or_clone(segment), rates));
            self.segments = segments.map(Arc::new).collect();
        }
        self
    }
}

impl Segment {
    pub fn estimate(&self, rates: &Rates) -> Duration {
        self.times(rates).fold(Duration::ZERO, Duration::saturating_add)
    }

    /// A constant counts only for its launch, which the worker's thread has to make. Otherwise a costly one would cut
    /// the plan for all of its later runs.
    fn times(&self, rates: &Rates) -> impl Iterator<Item = Duration> {
        let cost =
            |task: usize| if task < self.setup { Cost::default() } else { self.tasks[task].step.cost() };
        (0..self.tasks.len()).map(move |task| rates.estimate(cost(task)))
    }
}

fn cut(whole: Segment, rates: &Rates) -> Vec<Segment> {
    let times = Vec::from_iter(whole.times(rates));
    let mut segments = Vec::new();
    let mut segment = Segment::default();
    let mut length = Duration::ZERO;
    for (number, (mut task, time)) in whole.tasks.into_iter().zip(times).enumerate() {
        length = length.saturating_add(time);
        if (length > SEGMENT && !segment.tasks.is_empty()) || segment.tasks.len() == MOST_STEPS {
            segment.tasks.shrink_to_fit();
            segments.push(std::mem::take(&mut segment));
            length = time;
        }
        // A segment starts once the one before it has ended, so only the edges within it remain.
        let first = number - segment.tasks.len();
        task.after = task.after.iter().filter_map(|earlier| earlier.checked_sub(first)).collect();
        segment.setup += usize::from(number < whole.setup);
        segment.tasks.push(task);
    }
    segments.push(segment);
    segments
}

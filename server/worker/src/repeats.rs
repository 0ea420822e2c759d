//! Merges identical runs that queue up behind one another into one run with a repeat count.
//!
//! The two events that time a run keep the device from the next for 3 µs, which is a fifth of a small launch.

use std::rc::Weak;
use std::time::Duration;

use foldhash::HashMap;
use telegpu_shm::Payer;

use crate::messages::{Run, TensorId};

/// The first of them is answered no later than this after its own end.
const LONGEST_BATCH: Duration = Duration::from_millis(1);
const MAX_SERIES: usize = 16;
/// With more tensors, comparing runs would cost more than merging saves.
const MAX_TENSORS: usize = 32;

/// `J` is a job on the device. Whatever is no repeat must wait until all that is held has been taken.
pub struct Repeats<J> {
    /// None writes what another uses, so the order among them means nothing. The newest comes last.
    series: Vec<Series<J>>,
    /// The requests that get the same answer as the one that a batch runs under.
    followers: HashMap<u64, Vec<u64>>,
}

struct Series<J> {
    payer: Payer,
    run: Run,
    /// The last two jobs that ran it. While the earlier one lasts, its stream has enough to do.
    jobs: [Weak<J>; 2],
    held: Vec<u64>,
}

/// Held requests as one run, under the number of the last.
#[derive(Debug, PartialEq)]
pub struct Batch {
    series: usize,
    pub request: u64,
    pub count: u32,
    pub payer: Payer,
    pub run: Run,
}

fn written(run: &Run) -> impl Iterator<Item = &TensorId> {
    run.outputs.iter().chain(&run.states)
}

fn writes_to(writer: &Run, other: &Run) -> bool {
    written(writer).any(|tensor| other.inputs.contains(tensor) || other.outputs.contains(tensor))
}

impl<J> Repeats<J> {
    pub fn new() -> Self {
        Self { series: Vec::new(), followers: HashMap::default() }
    }

    /// Starts a series, with the job of its first run.
    pub fn begin(&mut self, payer: Payer, run: &Run, job: Weak<J>) {
        if run.inputs.len() + run.outputs.len() <= MAX_TENSORS {
            self.series.retain(|series| !writes_to(run, &series.run) && !writes_to(&series.run, run));
            self.series.drain(..usize::from(self.series.len() == MAX_SERIES));
            self.series.push(Series { payer, run: run.clone(), jobs: [Weak::new(), job], held: Vec::new() });
        }
    }

    /// `false` if it is no repeat.
    pub fn hold(&mut self, request: u64, payer: Payer, run: &Run) -> bool {
        let series = self.series.iter_mut().find(|series| series.payer == payer && series.run == *run);
        series.map(|series| series.held.push(request)).is_some()
    }

    /// Its job belongs in [`extend`](Self::extend).
    pub fn take(&mut self, even_if_early: bool) -> Option<Batch> {
        let is_due = |Series { run, jobs, held, .. }: &Series<J>| {
            !held.is_empty()
                && (even_if_early
                    || jobs[0].strong_count() == 0
                    || run.estimate * (held.len() as u32 + 1) > LONGEST_BATCH)
        };
        let series = self.series.iter().position(is_due)?;
        let Series { payer, run, held, .. } = &mut self.series[series];
        let (count, request) = (held.len() as u32, held.pop()?);
        if count > 1 {
            self.followers.insert(request, std::mem::take(held));
        }
        let run = Run { times: run.times * count, estimate: run.estimate * count, ..run.clone() };
        Some(Batch { series, request, count, payer: *payer, run })
    }

    pub fn extend(&mut self, batch: &Batch, job: Weak<J>) {
        let jobs = &mut self.series[batch.series].jobs;
        *jobs = [std::mem::take(&mut jobs[1]), job];
    }

    pub fn followers_of(&mut self, request: u64) -> Vec<u64> {
        self.followers.remove(&request).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::messages::{GraphId, Source};

    fn run(input: u64, output: u64, microseconds: u64) -> Run {
        Run {
            source: Source::Graph(GraphId(0)),
            inputs: vec![TensorId(input)],
            shape_values: Vec::new(),
            states: Vec::new(),
            outputs: vec![TensorId(output)],
            times: 2,
            estimate: Duration::from_micros(microseconds),
            plan_owner: None,
        }
    }

    /// With the two jobs that keep its stream busy.
    fn busy_with(run: &Run) -> (Repeats<()>, [Rc<()>; 2]) {
        let (mut repeats, jobs) = (Repeats::new(), [(); 2].map(Rc::new));
        repeats.begin(7, run, Rc::downgrade(&jobs[0]));
        assert!(repeats.hold(1, 7, run));
        let second = repeats.take(false).expect("behind one job, nothing waits");
        repeats.extend(&second, Rc::downgrade(&jobs[1]));
        (repeats, jobs)
    }

    #[test]
    fn runs_are_held_only_while_two_jobs_keep_the_stream_busy() {
        let (mut repeats, [first, _second]) = busy_with(&run(0, 1, 10));
        assert!(!repeats.hold(9, 8, &run(0, 1, 10)) && !repeats.hold(9, 7, &run(0, 2, 10)));
        assert!((2..5).all(|request| repeats.hold(request, 7, &run(0, 1, 10))));
        assert_eq!(repeats.take(false), None);
        drop(first);
        let merged =
            Batch { series: 0, request: 4, count: 3, payer: 7, run: Run { times: 6, ..run(0, 1, 30) } };
        assert_eq!((repeats.take(false), repeats.followers_of(4)), (Some(merged), vec![2, 3]));
    }

    #[test]
    fn a_batch_stays_short() {
        let (mut repeats, _jobs) = busy_with(&run(0, 1, 300));
        let due = [2, 3, 4]
            .map(|request| repeats.hold(request, 7, &run(0, 1, 300)) && repeats.take(false).is_some());
        assert_eq!(due, [false, false, true]);
    }

    #[test]
    fn a_series_ends_at_a_run_that_it_could_not_change_places_with() {
        for (other, goes_on) in
            [(run(0, 2, 10), true), (run(1, 2, 10), false), (run(2, 1, 10), false), (run(2, 0, 10), false)]
        {
            let (mut repeats, jobs) = busy_with(&run(0, 1, 10));
            repeats.begin(7, &other, Rc::downgrade(&jobs[1]));
            assert_eq!(repeats.hold(2, 7, &run(0, 1, 10)), goes_on, "{other:?}");
        }
    }
}

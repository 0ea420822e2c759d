//! Merges identical runs that queue up behind one another into one run with a repeat count.
//!
//! The event that ends a run keeps the device from the next for 1.5 µs, which is over half of a tiny launch.

use std::rc::{Rc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use telegpu_ipc::messages::Run;
use telegpu_shm::Payer;

use crate::prepared::Prepared;

/// The first run of a batch is answered no later than this after its own end.
const LONGEST_BATCH: Duration = Duration::from_millis(1);
/// The worker answers nobody while it launches a batch, and callers send no more until they are answered.
const MOST_IN_A_BATCH: usize = 24;
/// With this many series on the device, the others fill each one's gaps, and holding runs would only delay their answers.
const SERIES_THAT_FILL_THE_DEVICE: usize = 3;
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
    launch: Rc<Prepared>,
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

impl<J> Repeats<J> {
    pub fn new() -> Self {
        Self { series: Vec::new(), followers: HashMap::default() }
    }

    /// Notes a run that is no repeat. With its job, it starts a series.
    pub fn begin(&mut self, payer: Payer, launch: Rc<Prepared>, run: Run, job: Option<Weak<J>>) {
        if launch.definition.inputs.len() + launch.definition.outputs.len() > MAX_TENSORS {
            return;
        }
        let Some(job) = job else { return };
        self.series.retain(|series| !launch.writes_to(&series.launch) && !series.launch.writes_to(&launch));
        self.series.drain(..usize::from(self.series.len() == MAX_SERIES));
        self.series.push(Series { payer, launch, run, jobs: [Weak::new(), job], held: Vec::new() });
    }

    /// Holds a run back for a batch. Gives `false` if the run is no repeat.
    pub fn hold(&mut self, request: u64, payer: Payer, run: Run) -> bool {
        let series = self.series.iter_mut().find(|series| series.payer == payer && series.run == run);
        series.map(|series| series.held.push(request)).is_some()
    }

    /// Gives the batch that has been held longest among those that are due. Pass its job to [`extend`](Self::extend).
    pub fn take(&mut self, even_if_early: bool) -> Option<Batch> {
        let running = self.series.iter().filter(|series| series.jobs[1].strong_count() > 0);
        let even_if_early = even_if_early || running.count() >= SERIES_THAT_FILL_THE_DEVICE;
        let is_due = |Series { run, jobs, held, .. }: &Series<J>| {
            !held.is_empty()
                && (even_if_early
                    || jobs[0].strong_count() == 0
                    || run.estimate * (held.len() as u32 + 1) > LONGEST_BATCH)
        };
        let due = self.series.iter().enumerate().filter(|(_, series)| is_due(series));
        let (series, _) = due.min_by_key(|(_, series)| series.held[0])?;
        let Series { payer, run, held, .. } = &mut self.series[series];
        let fitting = LONGEST_BATCH.div_duration_f64(run.estimate) as usize;
        let count = fitting.clamp(1, MOST_IN_A_BATCH).min(held.len());
        let request = held.remove(count - 1);
        if count > 1 {
            self.followers.insert(request, held.drain(..count - 1).collect());
        }
        let count = count as u32;
        let run = Run { times: run.times * count, estimate: run.estimate * count, ..*run };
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
    use telegpu_ipc::messages::{GraphId, LaunchDef, LaunchId, ProgramId, TensorId};

    use super::*;

    /// The launch's id has the input's number in its tens, and the output's in its ones.
    fn run(input: u64, output: u64, microseconds: u64) -> Run {
        Run {
            launch: LaunchId(10 * input + output),
            segment: 0,
            times: 2,
            estimate: Duration::from_micros(microseconds),
        }
    }

    fn launch_of(run: Run) -> Rc<Prepared> {
        Rc::new(Prepared::new(LaunchDef {
            program: ProgramId::Graph(GraphId(0)),
            inputs: vec![TensorId(run.launch.0 / 10)],
            shape_values: Vec::new(),
            overwritten: Vec::new(),
            flag: None,
            outputs: vec![TensorId(run.launch.0 % 10)],
            plan_owner: 7,
        }))
    }

    /// With the two jobs that keep its stream busy.
    fn busy_with(run: Run) -> (Repeats<()>, [Rc<()>; 2]) {
        let (mut repeats, jobs) = (Repeats::new(), [(); 2].map(Rc::new));
        repeats.begin(7, launch_of(run), run, Some(Rc::downgrade(&jobs[0])));
        assert!(repeats.hold(1, 7, run));
        let second = repeats.take(false).expect("behind one job, nothing waits");
        repeats.extend(&second, Rc::downgrade(&jobs[1]));
        (repeats, jobs)
    }

    #[test]
    fn runs_are_held_only_while_two_jobs_keep_the_stream_busy() {
        let (mut repeats, [first, _second]) = busy_with(run(0, 1, 10));
        assert!(!repeats.hold(9, 8, run(0, 1, 10)) && !repeats.hold(9, 7, run(0, 2, 10)));
        assert!((2..5).all(|request| repeats.hold(request, 7, run(0, 1, 10))));
        assert_eq!(repeats.take(false), None);
        drop(first);
        let merged =
            Batch { series: 0, request: 4, count: 3, payer: 7, run: Run { times: 6, ..run(0, 1, 30) } };
        assert_eq!((repeats.take(false), repeats.followers_of(4)), (Some(merged), vec![2, 3]));
    }

    #[test]
    fn a_batch_stays_short() {
        let (mut repeats, _jobs) = busy_with(run(0, 1, 300));
        let due = [2, 3, 4]
            .map(|request| repeats.hold(request, 7, run(0, 1, 300)) && repeats.take(false).is_some());
        assert_eq!(due, [false, false, true]);
    }

    #[test]
    fn a_batch_of_tiny_runs_has_a_limit_too() {
        let (mut repeats, _jobs) = busy_with(run(0, 1, 1));
        assert!((2..32).all(|request| repeats.hold(request, 7, run(0, 1, 1))));
        let counts = std::iter::from_fn(|| repeats.take(true).map(|batch| batch.count));
        assert_eq!(Vec::from_iter(counts), [24, 6]);
    }

    #[test]
    fn nothing_is_held_while_other_series_fill_the_device() {
        let (mut repeats, jobs) = busy_with(run(0, 1, 10));
        assert!(repeats.hold(2, 7, run(0, 1, 10)));
        let due = [2, 3].map(|output| {
            let other = run(0, output, 10);
            repeats.begin(7, launch_of(other), other, Some(Rc::downgrade(&jobs[1])));
            repeats.take(false).is_some()
        });
        assert_eq!(due, [false, true]);
    }

    #[test]
    fn a_backlog_is_cut_into_short_batches_and_the_oldest_goes_first() {
        let (mut repeats, jobs) = busy_with(run(0, 1, 400));
        repeats.begin(7, launch_of(run(0, 2, 400)), run(0, 2, 400), Some(Rc::downgrade(&jobs[1])));
        for (request, output) in [(2, 2), (3, 1), (4, 2), (5, 2)] {
            assert!(repeats.hold(request, 7, run(0, output, 400)));
        }
        let batches = std::iter::from_fn(|| repeats.take(true).map(|batch| (batch.request, batch.count)));
        assert_eq!(Vec::from_iter(batches), [(4, 2), (3, 1), (5, 1)]);
        assert_eq!(repeats.followers_of(4), [2]);
    }

    #[test]
    fn a_series_ends_at_a_run_that_it_could_not_change_places_with() {
        for (other, goes_on) in
            [(run(0, 2, 10), true), (run(1, 2, 10), false), (run(2, 1, 10), false), (run(2, 0, 10), false)]
        {
            let (mut repeats, jobs) = busy_with(run(0, 1, 10));
            repeats.begin(7, launch_of(other), other, Some(Rc::downgrade(&jobs[1])));
            assert_eq!(repeats.hold(2, 7, run(0, 1, 10)), goes_on, "{other:?}");
        }
    }
}

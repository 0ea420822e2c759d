//! Merges identical runs that queue up behind one another into one run with a repeat count.
//!
//! The two events that time a run keep the device from the next for 3 µs, which is a fifth of a small launch.

use std::rc::Weak;
use std::time::Duration;

use foldhash::HashMap;
use telegpu_shm::Payer;

use crate::messages::Run;

/// The first of them is answered no later than this after its own end.
const LONGEST_BATCH: Duration = Duration::from_millis(1);

/// `J` is a job on the device.
pub struct Repeats<J> {
    /// The latest run to be started, as it was asked for.
    latest: Option<(Payer, Run)>,
    /// The last two jobs that ran it. While the earlier one lasts, the device has enough to do.
    jobs: [Weak<J>; 2],
    held: Vec<u64>,
    /// The requests that get the same answer as the one that a batch runs under.
    followers: HashMap<u64, Vec<u64>>,
}

impl<J> Repeats<J> {
    pub fn new() -> Self {
        Self { latest: None, jobs: Default::default(), held: Vec::new(), followers: HashMap::default() }
    }

    pub fn is_repeat(&self, payer: Payer, run: &Run) -> bool {
        self.latest.as_ref().is_some_and(|(latest_payer, latest)| *latest_payer == payer && latest == run)
    }

    /// Starts a series, with the job of its first run.
    pub fn begin(&mut self, payer: Payer, run: Run, job: Weak<J>) {
        (self.latest, self.jobs) = (Some((payer, run)), [Weak::new(), job]);
    }

    pub fn hold(&mut self, request: u64) {
        self.held.push(request);
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    pub fn is_due(&self) -> bool {
        let Some((_, run)) = self.latest.as_ref().filter(|_| !self.held.is_empty()) else { return false };
        self.jobs[0].strong_count() == 0 || run.estimate * (self.held.len() as u32 + 1) > LONGEST_BATCH
    }

    /// The held requests as one, under the number of the last. Its job belongs in [`extend`](Self::extend).
    pub fn take(&mut self) -> Option<(u64, Payer, Run)> {
        let (request, (payer, run)) = (self.held.pop()?, self.latest.as_ref()?);
        let count = self.held.len() as u32 + 1;
        if count > 1 {
            self.followers.insert(request, std::mem::take(&mut self.held));
        }
        Some((
            request,
            *payer,
            Run { times: run.times * count, estimate: run.estimate * count, ..run.clone() },
        ))
    }

    pub fn extend(&mut self, job: Weak<J>) {
        self.jobs = [std::mem::take(&mut self.jobs[1]), job];
    }

    pub fn followers_of(&mut self, request: u64) -> Vec<u64> {
        self.followers.remove(&request).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::messages::{GraphId, Source, TensorId};

    fn run(output: u64, microseconds: u64) -> Run {
        Run {
            source: Source::Graph(GraphId(0)),
            inputs: Vec::new(),
            shape_values: Vec::new(),
            states: Vec::new(),
            outputs: vec![TensorId(output)],
            times: 2,
            estimate: Duration::from_micros(microseconds),
        }
    }

    #[test]
    fn runs_are_held_only_while_two_jobs_keep_the_device_busy() {
        let (mut repeats, [first, second]) = (Repeats::new(), [(); 2].map(Rc::new));
        repeats.begin(7, run(1, 10), Rc::downgrade(&first));
        assert!(repeats.is_repeat(7, &run(1, 10)));
        assert!(!repeats.is_repeat(8, &run(1, 10)) && !repeats.is_repeat(7, &run(2, 10)));
        repeats.hold(1);
        assert!(repeats.is_due());
        assert_eq!(repeats.take(), Some((1, 7, run(1, 10))));
        repeats.extend(Rc::downgrade(&second));
        (2..5).for_each(|request| repeats.hold(request));
        assert!(!repeats.is_due());
        drop(first);
        assert!(repeats.is_due());
        assert_eq!(repeats.take(), Some((4, 7, Run { times: 6, ..run(1, 30) })));
        assert_eq!(repeats.followers_of(4), [2, 3]);
    }

    #[test]
    fn a_batch_stays_short() {
        let (mut repeats, job) = (Repeats::new(), Rc::new(()));
        repeats.begin(7, run(1, 300), Rc::downgrade(&job));
        repeats.extend(Rc::downgrade(&job));
        let due = [1, 2, 3].map(|request| {
            repeats.hold(request);
            repeats.is_due()
        });
        assert_eq!(due, [false, false, true]);
    }
}

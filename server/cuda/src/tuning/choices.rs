//! Chooses a library's algorithm for each problem: its heuristic's first choice, until a race finds a quicker one.

use std::fmt::Debug;
use std::hash::Hash;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::Result;

use crate::jit::DiskCache;
use crate::launch::{Digest, digest};

const REMEMBERED_PROBLEMS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Tuning tries this many of the heuristic's choices.
const RANKS: usize = 8;

/// A library whose heuristic ranks its algorithms for a problem.
pub trait Algorithms {
    type Problem: Clone + Debug + Eq + Hash;
    type Solution;

    fn first(&self, problem: &Self::Problem) -> Result<Self::Solution>;

    /// The rank is at least 1.
    fn later(&self, problem: &Self::Problem, rank: usize) -> Option<Self::Solution>;
}

pub struct Choices<L: Algorithms> {
    pub library: L,
    /// This is `None` if tuning is turned off.
    pub records: Option<Records>,
    known: Mutex<LruCache<L::Problem, Choice<L::Solution>>>,
}

/// The best solution so far.
type Choice<S> = (Arc<S>, Progress);

#[derive(Clone, Copy)]
struct Progress {
    best_rank: usize,
    /// The ranks from this one up to [`RANKS`] have not been tried.
    next_rank: usize,
}

/// Keeps what tuning has found. A record is one byte with the best rank, so it can only name an algorithm that the
/// library offers.
pub struct Records {
    /// The library's version and the card's model, on which both the ranks and their speeds depend.
    pub setting: String,
    pub on_disk: Option<Arc<DiskCache>>,
}

impl<L: Algorithms> Choices<L> {
    pub fn new(library: L) -> Self {
        Self { library, records: None, known: Mutex::new(LruCache::new(REMEMBERED_PROBLEMS)) }
    }

    pub fn best(&self, problem: &L::Problem) -> Result<Arc<L::Solution>> {
        self.choice(problem).map(|(best, _)| best)
    }

    /// The library may take tens of milliseconds to load its kernels, and no lock is held meanwhile.
    fn choice(&self, problem: &L::Problem) -> Result<Choice<L::Solution>> {
        if let Some(known) = self.known.lock().get(problem) {
            return Ok(known.clone());
        }
        let recorded = self.records.as_ref().map_or(Some(0), |records| records.rank(problem));
        let tuned = recorded.filter(|&rank| rank > 0).and_then(|rank| self.library.later(problem, rank));
        let best = Arc::new(tuned.map_or_else(|| self.library.first(problem), Ok)?);
        let progress = Progress { best_rank: 0, next_rank: if recorded.is_some() { RANKS } else { 1 } };
        Ok(self.known.lock().get_or_insert(problem.clone(), || (best, progress)).clone())
    }

    pub fn has_untried(&self, problem: &L::Problem) -> bool {
        self.choice(problem).is_ok_and(|(_, progress)| progress.next_rank < RANKS)
    }

    /// Offers `is_quicker` the next algorithm and the best so far.
    pub fn try_next(
        &self,
        problem: &L::Problem,
        is_quicker: impl FnOnce(&L::Solution, &L::Solution) -> Result<bool>,
    ) -> Result<()> {
        let (mut best, mut progress) = self.choice(problem)?;
        if let Some(candidate) = self.library.later(problem, progress.next_rank)
            && is_quicker(&candidate, &best)?
        {
            best = Arc::new(candidate);
            progress.best_rank = progress.next_rank;
        }
        progress.next_rank += 1;
        if let Some(records) = self.records.as_ref().filter(|_| progress.next_rank == RANKS) {
            records.keep(problem, progress.best_rank);
        }
        self.known.lock().put(problem.clone(), (best, progress));
        Ok(())
    }
}

impl Records {
    fn key(&self, problem: &impl Debug) -> Digest {
        digest(&[format!("{} {problem:?}", self.setting).as_bytes()])
    }

    fn rank(&self, problem: &impl Debug) -> Option<usize> {
        let record = self.on_disk.as_ref()?.read(&self.key(problem))?;
        record.first().map(|&rank| rank.into()).filter(|&rank| rank < RANKS)
    }

    fn keep(&self, problem: &impl Debug, rank: usize) {
        self.on_disk.iter().for_each(|cache| cache.write(&self.key(problem), &[rank as u8]));
    }
}

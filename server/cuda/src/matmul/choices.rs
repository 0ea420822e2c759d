//! Chooses cuBLASLt's algorithm for each problem: its heuristic's first choice, until a trial finds a quicker one.

use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::Result;

use super::lt::{Epilogue, Lt, Solution};
use super::tiling::Problem;
use crate::jit::DiskCache;
use crate::launch::{Digest, digest};

const REMEMBERED_PROBLEMS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Tuning tries this many of the heuristic's choices.
const RANKS: usize = 8;

pub(super) struct Choices {
    pub library: Lt,
    /// This is `None` if tuning is turned off.
    pub records: Option<Records>,
    known: Mutex<LruCache<(Problem, Epilogue), Choice>>,
}

#[derive(Clone)]
struct Choice {
    best: Arc<Solution>,
    /// The ranks from this one up to [`RANKS`] have not been tried.
    next_rank: usize,
}

/// Keeps what tuning has found. A record is one byte with the best rank, so it can only name an algorithm that the
/// library offers.
pub(super) struct Records {
    /// The library's version and the card's model, on which both the ranks and their speeds depend.
    pub setting: String,
    pub on_disk: Option<Arc<DiskCache>>,
}

impl Choices {
    pub fn new(library: Lt) -> Self {
        Self { library, records: None, known: Mutex::new(LruCache::new(REMEMBERED_PROBLEMS)) }
    }

    pub fn best(&self, problem: Problem, epilogue: Epilogue) -> Result<Arc<Solution>> {
        self.choice(problem, epilogue).map(|choice| choice.best)
    }

    /// The library may take tens of milliseconds to load its kernels, and no lock is held meanwhile.
    fn choice(&self, problem: Problem, epilogue: Epilogue) -> Result<Choice> {
        if let Some(known) = self.known.lock().get(&(problem, epilogue)) {
            return Ok(known.clone());
        }
        let recorded = self.records.as_ref().map_or(Some(0), |records| records.rank(problem, epilogue));
        let tuned = recorded
            .filter(|&rank| rank > 0)
            .and_then(|rank| self.library.alternative(problem, epilogue, rank));
        let best = Arc::new(tuned.map_or_else(|| self.library.solve(problem, epilogue), Ok)?);
        let choice = Choice { best, next_rank: if recorded.is_some() { RANKS } else { 1 } };
        Ok(self.known.lock().get_or_insert((problem, epilogue), || choice).clone())
    }

    pub fn has_untried(&self, problem: Problem, epilogue: Epilogue) -> bool {
        self.choice(problem, epilogue).is_ok_and(|choice| choice.next_rank < RANKS)
    }

    /// Offers `is_quicker` the next algorithm and the best so far.
    pub fn try_next(
        &self,
        problem: Problem,
        epilogue: Epilogue,
        is_quicker: impl FnOnce(&Solution, &Solution) -> Result<bool>,
    ) -> Result<()> {
        let mut choice = self.choice(problem, epilogue)?;
        if let Some(candidate) = self.library.alternative(problem, epilogue, choice.next_rank)
            && is_quicker(&candidate, &choice.best)?
        {
            choice.best = Arc::new(candidate);
        }
        choice.next_rank += 1;
        if let Some(records) = self.records.as_ref().filter(|_| choice.next_rank == RANKS) {
            records.keep(&choice.best);
        }
        self.known.lock().put((problem, epilogue), choice);
        Ok(())
    }
}

impl Records {
    fn key(&self, problem: Problem, epilogue: Epilogue) -> Digest {
        digest(&[format!("{} {problem:?} {epilogue:?}", self.setting).as_bytes()])
    }

    fn rank(&self, problem: Problem, epilogue: Epilogue) -> Option<usize> {
        let record = self.on_disk.as_ref()?.read(&self.key(problem, epilogue))?;
        record.first().map(|&rank| rank.into()).filter(|&rank| rank < RANKS)
    }

    fn keep(&self, best: &Solution) {
        self.on_disk
            .iter()
            .for_each(|cache| cache.write(&self.key(best.problem, best.epilogue), &[best.rank as u8]));
    }
}

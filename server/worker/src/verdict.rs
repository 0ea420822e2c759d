//! Carries a failure on the device, such as a bad index, over to the work that was queued behind it.
//!
//! That work starts without waiting to hear how the earlier work went. It can do no harm, since generated kernels keep
//! every index in range. If the earlier work turns out to have failed, its results count as failed too.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use telegpu_graph::Error;
use telegpu_ipc::messages::TensorId;

/// Whether some work has failed, which is known once all of its jobs have ended.
pub struct Verdict {
    running_jobs: Cell<usize>,
    /// The verdicts on what the work reads, which were still open when it was started.
    sources: RefCell<Vec<Rc<Verdict>>>,
    failure: OnceCell<Error>,
    pub watch: Option<Watch>,
}

/// An unbroken series of launches that spare their state with one flag. If one fails, the flag tells all later ones.
#[derive(Clone, Copy, PartialEq)]
pub struct Watch {
    pub flag: TensorId,
    pub first_request: u64,
}

impl Verdict {
    pub fn new(jobs: usize, sources: Vec<Rc<Verdict>>, watch: Option<Watch>) -> Rc<Self> {
        Rc::new(Self { running_jobs: jobs.into(), sources: sources.into(), failure: OnceCell::new(), watch })
    }

    pub fn is_open(&self) -> bool {
        self.running_jobs.get() > 0
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.get()
    }

    /// The streams are polled one by one, so a job may be seen to end before one that it followed.
    pub fn awaits_a_source(&self) -> bool {
        self.sources.borrow().iter().any(|source| source.is_open())
    }

    /// Notes the end of a job, with the error that the device found in it. Returns the work's failure so far.
    pub fn end_job(&self, own_failure: Option<Error>) -> Option<&Error> {
        self.running_jobs.set(self.running_jobs.get() - 1);
        let inherited = self.sources.take().iter().find_map(|source| source.failure().map(Error::inherited));
        if let Some(failure) = inherited.or(own_failure) {
            self.failure.get_or_init(|| failure);
        }
        self.failure()
    }
}

/// A request that is answered once these verdicts are in.
pub struct Settling {
    pub request: u64,
    pub verdicts: Vec<Rc<Verdict>>,
}

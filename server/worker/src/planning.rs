//! Makes plans beside the worker's other work, so that only the launch that needs a plan waits for it.
//!
//! A thread of its own plans and compiles. Loading needs the device, so the worker's thread does that, a segment at a time.
//! The front asks for a plan before it sends the first run, and hears when that plan has left the cache. A run that finds
//! no plan all the same, because the two crossed, makes it on the worker's own thread.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use lru::LruCache;
use telegpu_compiler::Backend;
use telegpu_graph::device::Rates;
use telegpu_graph::{Error, Result};
use telegpu_ipc::messages::{CacheLimits, GraphId, Outcome, PlanId};

use crate::graphs::Source;
use crate::key::Key;
use crate::loading::{Loaded, Loading, Planned};

/// The plans that wait for their first run may hold this share of what the cache may.
const READY_SHARE: u64 = 4;

/// Tells the front, by being dropped, that it must ask for that plan again.
pub struct Notice {
    id: PlanId,
    outbox: Rc<RefCell<Vec<PlanId>>>,
}

pub struct Planner<B: Backend> {
    compiler: Arc<B::Compiler>,
    rates: Rates,
    /// The plans that are being made, by the numbers of their requests.
    pending: HashMap<u64, (Rc<Key>, Option<Notice>)>,
    results: mpsc::Receiver<(u64, Result<Planned<B::Compiler>>)>,
    result_sender: mpsc::Sender<(u64, Result<Planned<B::Compiler>>)>,
    /// These plans take turns to load a segment.
    loading: VecDeque<(u64, Loading<B>)>,
    /// After each segment, the worker's other work gets as much time as the loading took.
    next_load: Instant,
    ready: LruCache<Rc<Key>, (Loaded<B>, Option<Notice>), RandomState>,
    ready_bytes: u64,
    limits: CacheLimits,
    dropped: Rc<RefCell<Vec<PlanId>>>,
}

impl Drop for Notice {
    fn drop(&mut self) {
        self.outbox.borrow_mut().push(self.id);
    }
}

impl<B: Backend> Planner<B> {
    pub fn new(backend: &B, limits: CacheLimits) -> Self {
        let (result_sender, results) = mpsc::channel();
        Self {
            compiler: backend.compiler().clone(),
            rates: backend.describe().rates,
            pending: HashMap::default(),
            results,
            result_sender,
            loading: VecDeque::new(),
            next_load: Instant::now(),
            ready: LruCache::unbounded_with_hasher(RandomState::default()),
            ready_bytes: 0,
            limits,
            dropped: Rc::default(),
        }
    }

    pub fn notice(&self, id: PlanId) -> Notice {
        Notice { id, outbox: self.dropped.clone() }
    }

    pub fn take_dropped(&self) -> Vec<PlanId> {
        self.dropped.take()
    }

    pub fn is_busy(&self) -> bool {
        !self.pending.is_empty()
    }

    /// The front limits how many of these each user has at once.
    pub fn start(
        &mut self,
        request: u64,
        source: Source,
        key: Rc<Key>,
        notice: Option<Notice>,
    ) -> Result<()> {
        let compiler = self.compiler.clone();
        let rates = self.rates;
        let results = self.result_sender.clone();
        let inputs = key.inputs.clone();
        let aliased = key.aliased.clone();
        let work = move || {
            results.send((request, Planned::of(&*compiler, &rates, source, &inputs, &aliased))).is_ok()
        };
        std::thread::Builder::new().name("planner".to_owned()).spawn(work).map_err(Error::internal)?;
        self.pending.insert(request, (key, notice));
        Ok(())
    }

    /// Loads a segment if one is due. Returns a request whose plan has been made or has failed, with the answer to it.
    pub fn poll(&mut self, backend: &B) -> Option<(u64, Result<Outcome>)> {
        if !self.is_busy() {
            return None;
        }
        let (request, mut loading) = match self.results.try_recv() {
            Ok((request, Ok(planned))) => (request, Loading::new(planned)),
            Ok((request, Err(error))) => return self.finish(request, Err(error)),
            Err(_) if Instant::now() < self.next_load => return None,
            Err(_) => self.loading.pop_front()?,
        };
        match loading.load_a_segment(backend) {
            Ok(_) if loading.is_complete() => self.finish(request, Ok(loading)),
            Ok(time) => {
                self.next_load = Instant::now() + time;
                self.loading.push_back((request, loading));
                None
            }
            Err(error) => self.finish(request, Err(error)),
        }
    }

    fn finish(&mut self, request: u64, outcome: Result<Loading<B>>) -> Option<(u64, Result<Outcome>)> {
        let (key, notice) = self.pending.remove(&request)?;
        let answer = outcome.map(|Loading { loaded, time, .. }| {
            let answer = Outcome { detail: loaded.describe(), bill: time, ..Outcome::default() };
            self.keep(key, loaded, notice);
            answer
        });
        Some((request, answer))
    }

    fn keep(&mut self, key: Rc<Key>, loaded: Loaded<B>, notice: Option<Notice>) {
        self.remove(&key);
        while self.ready.len() >= self.limits.plans
            || self.ready_bytes + loaded.host_bytes > self.limits.bytes / READY_SHARE
        {
            let Some((_, (oldest, _))) = self.ready.pop_lru() else { break };
            self.ready_bytes -= oldest.host_bytes;
        }
        self.ready_bytes += loaded.host_bytes;
        self.ready.put(key, (loaded, notice));
    }

    fn remove(&mut self, key: &Rc<Key>) -> Option<(Loaded<B>, Option<Notice>)> {
        self.ready.pop(key).inspect(|(loaded, _)| self.ready_bytes -= loaded.host_bytes)
    }

    /// Takes the plan that was made ahead, or else makes it now.
    pub fn take(
        &mut self,
        backend: &B,
        key: &Rc<Key>,
        source: impl FnOnce() -> Result<Source>,
    ) -> Result<(Loaded<B>, Option<Notice>)> {
        if let Some(ready) = self.remove(key) {
            return Ok(ready);
        }
        let planned = Planned::of(&*self.compiler, &self.rates, source()?, &key.inputs, &key.aliased)?;
        let mut loading = Loading::new(planned);
        while !loading.is_complete() {
            loading.load_a_segment(backend)?;
        }
        Ok((loading.loaded, None))
    }

    pub fn forget(&mut self, graph: GraphId) {
        let keys =
            Vec::from_iter(self.ready.iter().map(|(key, _)| key).filter(|key| key.is_of(graph)).cloned());
        keys.iter().for_each(|key| drop(self.remove(key)));
    }
}

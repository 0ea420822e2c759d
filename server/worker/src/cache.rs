//! Plans and their instances, bounded by count and by bytes.

use std::collections::VecDeque;
use std::rc::Rc;

use lru::LruCache;
use telegpu_compute::{Backend, Bindings, Buffer, Compiled};
use telegpu_graph::TensorSpec;

use crate::messages::{CacheCounters, CacheLimits, GraphId, Source};
use crate::streams::JobRef;

/// What the driver is taken to hold for each step of an instance, on the host and the device.
const INSTANCE_BYTES_PER_STEP: u64 = 4096;

/// All that decides a plan's steps. Addresses and the values of scalars do not.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    structure: Structure,
    pub inputs: Vec<TensorSpec>,
    pub aliased: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Structure {
    Gemm { trans_a: bool, trans_b: bool, alpha_is_zero: bool, beta_is_zero: bool },
    Graph(GraphId),
}

impl Key {
    pub fn new(source: Source, inputs: Vec<TensorSpec>, aliased: Vec<bool>) -> Self {
        let structure = match source {
            Source::Graph(graph) => Structure::Graph(graph),
            Source::Gemm(gemm) => Structure::Gemm {
                trans_a: gemm.trans_a,
                trans_b: gemm.trans_b,
                alpha_is_zero: gemm.alpha == 0.0,
                beta_is_zero: gemm.beta == 0.0,
            },
        };
        Self { structure, inputs, aliased }
    }
}

/// The addresses and scalars that are frozen into an instance.
#[derive(PartialEq)]
pub struct Imprint(Vec<u64>);

impl Imprint {
    pub fn new<B: Buffer>(inputs: &[Rc<B>], outputs: &[Rc<B>], scalars: &[f64]) -> Self {
        let addresses = inputs.iter().chain(outputs).map(|buffer| buffer.address());
        Self(addresses.chain(scalars.iter().map(|scalar| scalar.to_bits())).collect())
    }
}

/// The memory that a run needs beside its inputs and outputs. No two runs that overlap share it.
pub struct Scratch<B: Backend> {
    pub buffers: Vec<Rc<B::Buffer>>,
    pub workspace: Rc<B::Buffer>,
}

impl<B: Backend> Scratch<B> {
    pub fn bind(
        &self,
        inputs: Vec<Rc<B::Buffer>>,
        outputs: Vec<Rc<B::Buffer>>,
        scalars: Rc<[f64]>,
    ) -> Bindings<B::Buffer> {
        Bindings {
            inputs,
            outputs,
            scratch: self.buffers.clone(),
            workspace: self.workspace.clone(),
            scalars,
        }
    }
}

pub struct Instance<B: Backend> {
    pub executable: Rc<B::Instance>,
    pub scratch: Scratch<B>,
    pub imprint: Imprint,
    pub last_job: JobRef<B>,
}

pub struct CachedPlan<B: Backend> {
    pub compiled: Compiled<B::Program>,
    pub steps: usize,
    pub outputs: Vec<TensorSpec>,
    pub scratch_bytes: Vec<u64>,
    pub scalars: Rc<[f64]>,
    pub has_run: bool,
    /// The least recently used comes first.
    pub instances: Vec<Instance<B>>,
    /// Bindings that updates wrote over. One that comes back is worth an instance of its own.
    pub overwritten: VecDeque<Imprint>,
}

impl<B: Backend> CachedPlan<B> {
    fn instance_bytes(&self) -> u64 {
        let fixed = self.compiled.workspace_bytes + self.steps as u64 * INSTANCE_BYTES_PER_STEP;
        self.scratch_bytes.iter().fold(fixed, |sum, &bytes| sum.saturating_add(bytes))
    }

    fn bytes(&self) -> u64 {
        self.instance_bytes().saturating_mul(self.instances.len() as u64)
    }

    /// Whether one more instance would serve this binding better than updating one.
    pub fn should_grow(&self, imprint: &Imprint, limits: &CacheLimits) -> bool {
        let has_room = self.instances.len() < limits.instances_per_plan
            && self.bytes().saturating_add(self.instance_bytes()) <= limits.bytes;
        has_room && (self.idle_instance().is_none() || self.overwritten.contains(imprint))
    }

    pub fn idle_instance(&self) -> Option<usize> {
        self.instances.iter().position(|instance| instance.last_job.strong_count() == 0)
    }
}

pub struct PlanCache<B: Backend> {
    plans: LruCache<Key, CachedPlan<B>>,
    pub limits: CacheLimits,
    pub counters: CacheCounters,
}

impl<B: Backend> PlanCache<B> {
    pub fn new(limits: CacheLimits) -> Self {
        Self { plans: LruCache::unbounded(), limits, counters: CacheCounters::default() }
    }

    /// Lifts a plan out while it is in use, so that making room for its run cannot evict it.
    pub fn take(&mut self, key: &Key) -> Option<CachedPlan<B>> {
        let plan = self.remove(key);
        *if plan.is_some() { &mut self.counters.hits } else { &mut self.counters.misses } += 1;
        plan
    }

    pub fn put(&mut self, key: Key, plan: CachedPlan<B>) {
        if plan.bytes() > self.limits.bytes {
            self.counters.evictions += 1;
            return;
        }
        self.counters.bytes += plan.bytes();
        self.counters.instances += plan.instances.len() as u64;
        self.plans.put(key, plan);
        while (self.plans.len() > self.limits.plans || self.counters.bytes > self.limits.bytes)
            && self.evict_oldest()
        {}
    }

    /// Running jobs keep what they use of the plan until they finish.
    pub fn evict_oldest(&mut self) -> bool {
        let Some(key) = self.plans.peek_lru().map(|(key, _)| key.clone()) else { return false };
        self.counters.evictions += 1;
        self.remove(&key).is_some()
    }

    pub fn forget(&mut self, graph: GraphId) {
        let keys =
            self.plans.iter().map(|(key, _)| key).filter(|key| key.structure == Structure::Graph(graph));
        for key in keys.cloned().collect::<Vec<_>>() {
            self.remove(&key);
        }
    }

    pub fn report(&self) -> CacheCounters {
        CacheCounters { plans: self.plans.len() as u64, ..self.counters }
    }

    fn remove(&mut self, key: &Key) -> Option<CachedPlan<B>> {
        let plan = self.plans.pop(key)?;
        self.counters.bytes -= plan.bytes();
        self.counters.instances -= plan.instances.len() as u64;
        Some(plan)
    }
}

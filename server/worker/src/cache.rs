//! Caches plans and their instances, up to a count and a size, and evicts the least recently used.

use std::rc::Rc;

use foldhash::fast::RandomState;
use lru::LruCache;
use telegpu_compiler::Backend;
use telegpu_ipc::messages::{CacheCounters, CacheLimits, GraphId};
use telegpu_shm::Payer;

use crate::instances::CachedPlan;
use crate::key::Key;

/// The cache of plans. The users' plans and the server's are limited separately, so no user can evict a served model's.
pub struct PlanCache<B: Backend> {
    of_users: Partition<B>,
    of_server: Partition<B>,
    server: Payer,
    pub limits: CacheLimits,
    pub counters: CacheCounters,
}

struct Partition<B: Backend> {
    plans: LruCache<Rc<Key>, Box<CachedPlan<B>>, RandomState>,
    bytes: u64,
}

impl<B: Backend> Partition<B> {
    fn new() -> Self {
        Self { plans: LruCache::unbounded_with_hasher(RandomState::default()), bytes: 0 }
    }
}

impl<B: Backend> PlanCache<B> {
    pub fn new(limits: CacheLimits, server: Payer) -> Self {
        Self {
            of_users: Partition::new(),
            of_server: Partition::new(),
            server,
            limits,
            counters: CacheCounters::default(),
        }
    }

    fn partition(&mut self, payer: Payer) -> &mut Partition<B> {
        if payer == self.server { &mut self.of_server } else { &mut self.of_users }
    }

    /// Lists all keys, with the most recently used first within each partition.
    fn keys(&self) -> impl DoubleEndedIterator<Item = &Rc<Key>> {
        self.of_users.plans.iter().chain(&self.of_server.plans).map(|(key, _)| key)
    }

    /// Lifts a plan out while it is in use, so that making room for its run cannot evict it.
    pub fn take(&mut self, key: &Rc<Key>) -> Option<Box<CachedPlan<B>>> {
        let plan = self.remove(key);
        match plan {
            Some(_) => self.counters.hits += 1,
            None => self.counters.misses += 1,
        }
        plan
    }

    pub fn peek_mut(&mut self, key: &Rc<Key>) -> Option<&mut CachedPlan<B>> {
        self.partition(key.payer).plans.peek_mut(key).map(|plan| &mut **plan)
    }

    pub fn latest_key(&self, graph: GraphId) -> Option<Rc<Key>> {
        self.keys().find(|key| key.is_of(graph)).cloned()
    }

    pub fn take_latest(&mut self, graph: GraphId) -> Option<(Rc<Key>, Box<CachedPlan<B>>)> {
        let key = self.latest_key(graph)?;
        self.remove(&key).map(|plan| (key, plan))
    }

    /// A plan that is too large for the cache stays there without its scratch.
    pub fn put(&mut self, key: Rc<Key>, mut plan: Box<CachedPlan<B>>) {
        let limits = self.limits;
        let mut bytes = plan.bytes();
        if bytes > limits.bytes {
            plan.give_up_scratch();
            bytes = plan.bytes();
        }
        if bytes > limits.bytes {
            self.counters.evictions += 1;
            return;
        }
        let payer = key.payer;
        self.counters.instances += plan.instances.len() as u64;
        self.partition(payer).bytes += bytes;
        if let Some(replaced) = self.partition(payer).plans.put(key, plan) {
            self.discount(payer, &replaced);
        }
        let is_overfull =
            |partition: &Partition<B>| partition.plans.len() > limits.plans || partition.bytes > limits.bytes;
        while is_overfull(self.partition(payer)) && self.evict_oldest_beside(payer) {}
    }

    /// Takes the scratch from users' plans, the oldest first, until that `is_enough`. They stay planned and captured.
    pub fn give_up_scratch(&mut self, is_enough: impl Fn() -> bool) {
        let Partition { plans, bytes } = &mut self.of_users;
        for (_, plan) in plans.iter_mut().rev().take_while(|_| !is_enough()) {
            *bytes -= plan.bytes();
            self.counters.instances -= plan.instances.len() as u64;
            plan.give_up_scratch();
            *bytes += plan.bytes();
            self.counters.instances += plan.instances.len() as u64;
        }
    }

    /// Evicts the oldest plan of any user or, if there is none and the payer is the server, the server's own
    /// oldest. Running jobs keep what they use of the plan until they finish.
    pub fn evict_oldest_for(&mut self, payer: Payer) -> bool {
        let oldest = self.of_users.plans.peek_lru().map(|(key, _)| key.clone());
        self.evict(oldest) || (payer == self.server && self.evict_oldest_beside(payer))
    }

    pub fn evict_oldest_of(&mut self, payer: Payer) -> bool {
        let oldest = self.keys().rfind(|key| key.payer == payer).cloned();
        self.evict(oldest)
    }

    /// Evicts the oldest plan in the payer's partition.
    fn evict_oldest_beside(&mut self, payer: Payer) -> bool {
        let oldest = self.partition(payer).plans.peek_lru().map(|(key, _)| key.clone());
        self.evict(oldest)
    }

    fn evict(&mut self, key: Option<Rc<Key>>) -> bool {
        let Some(key) = key else { return false };
        let has_evicted = self.remove(&key).is_some();
        self.counters.evictions += u64::from(has_evicted);
        has_evicted
    }

    pub fn forget(&mut self, graph: GraphId) {
        for key in Vec::from_iter(self.keys().filter(|key| key.is_of(graph)).cloned()) {
            self.remove(&key);
        }
    }

    pub fn report(&self) -> CacheCounters {
        CacheCounters {
            plans: (self.of_users.plans.len() + self.of_server.plans.len()) as u64,
            bytes: self.of_users.bytes + self.of_server.bytes,
            evictable_bytes: self.of_users.bytes,
            ..self.counters
        }
    }

    pub fn remove(&mut self, key: &Rc<Key>) -> Option<Box<CachedPlan<B>>> {
        let plan = self.partition(key.payer).plans.pop(key)?;
        self.discount(key.payer, &plan);
        Some(plan)
    }

    fn discount(&mut self, payer: Payer, plan: &CachedPlan<B>) {
        self.partition(payer).bytes -= plan.bytes();
        self.counters.instances -= plan.instances.len() as u64;
    }
}

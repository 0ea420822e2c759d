//! Allocates device memory within the quotas, and makes room when it is short.

use std::rc::Rc;

use telegpu_compiler::{Backend, Charge, Quota};
use telegpu_graph::device::MemoryReport;
use telegpu_graph::{Error, Reason, Result, Size, refuse};

use crate::worker::Worker;

impl<B: Backend> Worker<B> {
    pub(crate) fn memory(&self) -> Result<MemoryReport> {
        let device = self.backend.memory()?;
        let total = self.ledger.capacity();
        let used = self.ledger.used();
        Ok(MemoryReport { total, free: device.free.min(total - used), ..device })
    }

    /// Allocates all of the buffers or none, and only from memory that is free now.
    pub(crate) fn try_allocate(&self, sizes: &[u64]) -> Result<Option<Vec<Rc<B::Buffer>>>> {
        let Some(charges) = sizes.iter().map(|&bytes| self.ledger.charge(bytes)).collect::<Option<Vec<_>>>()
        else {
            return Ok(None);
        };
        charges.into_iter().map(|charge| Ok(self.backend.allocate(charge)?.map(Rc::new))).collect()
    }

    /// Allocates all of the buffers. Before it gives up, it waits for short jobs, which may hold freed
    /// tensors, and evicts plans.
    pub(crate) fn allocate(
        &mut self,
        sizes: &[u64],
        purpose: impl FnOnce() -> String,
    ) -> Result<Vec<Rc<B::Buffer>>> {
        let needed = sizes.iter().fold(0, |sum: u64, &bytes| sum.saturating_add(bytes));
        while needed <= self.ledger.quota().map_or(u64::MAX, |quota| quota.limit).min(self.ledger.capacity())
        {
            if let Some(buffers) = self.try_allocate(sizes)? {
                return Ok(buffers);
            }
            if !self.make_room(needed)? {
                break;
            }
        }
        if let Some(quota) = self.exceeded_quota(needed) {
            return Err(past_quota(&purpose(), needed, quota));
        }
        let memory = self.memory()?;
        refuse!(
            OutOfMemory,
            "{} needs {}, and the device has {} free of {}; free some tensors, or work in smaller pieces",
            purpose(),
            Size(needed),
            Size(memory.free),
            Size(memory.total)
        )
    }

    /// Charges the current user for memory that the driver allocates by itself.
    pub(crate) fn charge_overhead(&self, bytes: u64, purpose: &str) -> Result<Charge> {
        let quota = self.ledger.quota().unwrap_or(Quota { limit: u64::MAX, held: 0 });
        self.ledger.for_overhead().charge(bytes).ok_or_else(|| past_quota(purpose, bytes, quota))
    }

    fn exceeded_quota(&self, needed: u64) -> Option<Quota> {
        self.ledger.quota().filter(|quota| quota.held.saturating_add(needed) > quota.limit)
    }

    /// Frees some memory by evicting plans or waiting for a job. Returns `false` when nothing more can be freed.
    fn make_room(&mut self, needed: u64) -> Result<bool> {
        // A user who is at their quota evicts only their own plans, since evicting others' would not help.
        if self.exceeded_quota(needed).is_some() {
            let payer = self.ledger.payer;
            if self.cache.evict_oldest_of(payer) {
                return Ok(true);
            }
            if self.streams.has_short_jobs(Some(payer)) {
                self.wait_for_a_job()?;
                return Ok(true);
            }
            return Ok(false);
        }
        if self.streams.has_short_jobs(None) {
            self.wait_for_a_job()?;
            return Ok(true);
        }
        let used = self.ledger.used();
        let is_enough = || used - self.ledger.used() >= needed;
        // Users whose scratch does not fit together take it from each other at every run, and must not plan anew each time.
        self.cache.give_up_scratch(is_enough);
        if self.ledger.used() < used {
            return Ok(true);
        }
        let mut has_evicted = false;
        while !is_enough() && self.cache.evict_oldest_for(self.ledger.payer) {
            has_evicted = true;
        }
        Ok(has_evicted)
    }
}

fn past_quota(purpose: &str, needed: u64, Quota { limit, held }: Quota) -> Error {
    Reason::QuotaExceeded.error(format!(
        "{purpose} needs {}, and you hold {} of your quota of {} over all devices; free some tensors, or ask the admin for more",
        Size(needed), Size(held), Size(limit)
    ))
}

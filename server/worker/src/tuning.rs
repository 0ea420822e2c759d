//! Looks for quicker algorithms for a plan that has become hot.
//!
//! A trial needs the device to itself, and keeps the worker for a few milliseconds. So it is made at the start of one of
//! the plan's runs, whose user is billed for it, and only while no other user has been active for a while.

use std::rc::Rc;
use std::time::{Duration, Instant};

use telegpu_compiler::Backend;
use telegpu_graph::{Reason, Result};

use crate::instances::{CachedPlan, Tuning};
use crate::worker::Worker;

/// After a trial, the plan must run for this many times as long before the next one.
const RUNNING_PER_TRIAL: u32 = 10;
/// The user must have had the device to themselves for this long.
const SOLITUDE: Duration = Duration::from_secs(1);

impl<B: Backend> Worker<B> {
    /// Takes one step of tuning, if one is due. After the last, the plan gets its new algorithms.
    pub(crate) fn tune(&mut self, plan: &mut CachedPlan<B>) -> Result<()> {
        let loaded = &plan.loaded;
        let Some(tuning) = plan.tuning.filter(|tuning| loaded.device_time.get() >= tuning.due) else {
            return Ok(());
        };
        if !self.streams.is_left_to(self.ledger.payer, SOLITUDE) {
            return Ok(());
        }
        let is_untuned =
            |&segment: &usize| self.backend.has_untried_algorithms(&loaded.segments[segment].program);
        let Some(segment) = (tuning.segment..loaded.segments.len()).find(is_untuned) else {
            self.finish_tuning(plan);
            return Ok(());
        };

        while self.streams.has_short_jobs(None) {
            self.wait_for_a_job()?;
        }
        // The runs that were waited for have their own bills.
        self.request_start = Instant::now();
        let allocate = |bytes| {
            let buffer = self.try_allocate(&[bytes])?.and_then(|mut buffers| buffers.pop());
            buffer.ok_or_else(|| Reason::OutOfMemory.error("there is no room for a trial"))
        };
        // A trial that fails, as for want of memory, costs no launch anything. If it has ruined the context, the run shows that.
        match self.backend.try_an_algorithm(&loaded.segments[segment].program, &allocate) {
            Ok(()) => {
                let due = loaded.device_time.get() + RUNNING_PER_TRIAL * self.request_start.elapsed();
                plan.tuning = Some(Tuning { due, segment });
                self.cache.counters.trials += 1;
            }
            Err(_) => self.finish_tuning(plan),
        }
        Ok(())
    }

    fn finish_tuning(&self, plan: &mut CachedPlan<B>) {
        plan.tuning = None;
        if let Some(retuned) = plan.loaded.retuned(&self.backend) {
            plan.loaded = Rc::new(retuned);
            plan.instances.clear();
        }
    }
}

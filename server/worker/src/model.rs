//! What served models need beyond graphs: weights that stay bound, and instances made ahead of their first run.

use std::rc::Rc;

use telegpu_compute::Backend;
use telegpu_graph::{Known, Result, refuse};

use crate::cache::{CachedPlan, Scratch};
use crate::messages::{GraphId, Run, Source, TensorId};
use crate::worker::Worker;

/// They never change, so they are neither part of a plan's key nor tracked for conflicts.
pub struct Weights<B: Backend> {
    pub known: Vec<Known>,
    pub buffers: Vec<Rc<B::Buffer>>,
}

impl<B: Backend + 'static> Worker<B> {
    pub(crate) fn bind_weights(&mut self, graph: GraphId, tensors: &[TensorId]) -> Result<()> {
        let known = tensors.iter().map(|&id| Ok(self.tensors.get(id)?.spec.clone().into()));
        let weights = Weights { known: known.collect::<Result<_>>()?, buffers: self.buffers(tensors)? };
        self.weights.insert(graph, weights);
        Ok(())
    }

    pub(crate) fn weights_of(&self, source: Source) -> Option<&Weights<B>> {
        if let Source::Graph(graph) = source { self.weights.get(&graph) } else { None }
    }

    pub(crate) fn prepare(&mut self, run: &Run) -> Result<()> {
        let key = self.key(run)?;
        let mut plan = self.cache.take(&key).map_or_else(|| self.plan(run.source, &key), Ok)?;
        let added = self.as_plan_owner(run, |worker| worker.add_instance(run, &mut plan));
        self.cache.put(key, plan);
        added
    }

    fn add_instance(&mut self, run: &Run, plan: &mut CachedPlan<B>) -> Result<()> {
        if plan.instances.is_empty() || plan.has_room(&self.cache.limits) {
            let buffers = self.allocate(&plan.scratch_sizes(), || "a run's scratch".to_owned())?;
            let Some(scratch) = Scratch::of(buffers) else { refuse!(Internal, "there is no workspace") };
            let instance = self.new_instance(plan, &self.arguments(run, plan.scalars.clone())?, scratch)?;
            plan.instances.push(instance);
        }
        Ok(())
    }
}

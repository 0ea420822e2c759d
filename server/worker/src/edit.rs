//! Carries a graph's latest instance over to its edited successor.

use std::rc::{Rc, Weak};
use std::time::Instant;

use telegpu_compute::Backend;
use telegpu_graph::inspection::{EditEffect, Edited};
use telegpu_graph::{Known, Result};

use crate::cache::{Arguments, CachedPlan, Instance, Key, Scratch};
use crate::messages::{Source, Succession};
use crate::worker::Worker;

const PLACEHOLDER_BYTES: u64 = 256;

impl<B: Backend + 'static> Worker<B> {
    /// The edit stands whatever happens here. What fails now, the next launch tries again and reports.
    pub(crate) fn edit(&mut self, succession: &Succession) -> Edited {
        let start = Instant::now();
        let effect = self.carry_over(succession).ok().flatten().unwrap_or(EditEffect::NotInstantiated);
        Edited { effect, time: start.elapsed() }
    }

    fn carry_over(&mut self, succession: &Succession) -> Result<Option<EditEffect>> {
        let Some((old_key, mut old)) = self.cache.take_latest(succession.old) else { return Ok(None) };
        let (Some(mut instance), Some(key)) =
            (old.instances.pop(), self.successor_key(succession, &old_key)?)
        else {
            return Ok(None);
        };
        let (mut plan, fits) = if key == old_key {
            (old, true)
        } else {
            let plan = self.plan(Source::Graph(succession.new), &key)?;
            instance.needs_setup = true;
            let fits = plan.scratch_sizes() == old.scratch_sizes() && plan.plan.has_topology_of(&old.plan);
            (plan, fits)
        };
        let arguments = self.latest_arguments(succession, &instance, &plan)?;
        let is_updated = fits && self.rebind(&mut instance, &plan, &arguments)?;
        if !fits {
            drop(instance);
            let Some(scratch) = self.try_allocate(&plan.scratch_sizes())?.and_then(Scratch::of) else {
                return Ok(None);
            };
            instance = self.new_instance(&plan, &arguments, scratch)?;
        }
        plan.instances.push(instance);
        self.cache.put(key, plan);
        Ok(Some(if is_updated { EditEffect::UpdatedInPlace } else { EditEffect::InstantiatedAgain }))
    }

    /// Edits only add inputs, so positions hold. `None` if a new one is not bound.
    fn successor_key(&self, succession: &Succession, old: &Key) -> Result<Option<Key>> {
        let graph = self.graph(succession.new)?;
        let mut inputs: Vec<Known> = Vec::new();
        for (input, bound) in succession.bound.iter().enumerate() {
            inputs.push(match (bound, old.inputs.get(input)) {
                (Some(id), _) => self.tensors.get(*id)?.spec.clone().into(),
                (None, Some(known)) => graph.known_input(input, &known.spec, known.value.as_ref())?,
                (None, None) => return Ok(None),
            });
        }
        let aliased =
            (0..graph.outputs().len()).map(|output| old.aliased.get(output) == Some(&true)).collect();
        Ok(Some(Key::new(self.ledger.payer, Source::Graph(succession.new), inputs, aliased)))
    }

    /// A tensor that has gone gets a placeholder. Nothing runs on it, since a launch rebinds first.
    fn latest_arguments(
        &mut self,
        succession: &Succession,
        instance: &Instance<B>,
        plan: &CachedPlan<B>,
    ) -> Result<Arguments<B>> {
        let mut placeholder: Option<Rc<B::Buffer>> = None;
        let bound: Vec<_> = succession
            .bound
            .iter()
            .map(|id| id.map(|id| Ok(self.tensors.get(id)?.buffer.clone())).transpose())
            .collect::<Result<_>>()?;
        let mut or_placeholder = |buffer: Option<Rc<B::Buffer>>| match buffer.or(placeholder.clone()) {
            Some(buffer) => Ok(buffer),
            None => Ok(placeholder
                .insert(self.allocate(&[PLACEHOLDER_BYTES], || "an edit".to_owned())?.remove(0))
                .clone()),
        };
        let last = |buffers: &[Weak<B::Buffer>], index: usize| buffers.get(index).and_then(Weak::upgrade);
        let inputs = bound
            .into_iter()
            .enumerate()
            .map(|(index, bound)| or_placeholder(bound.or(last(&instance.imprint.inputs, index))));
        let inputs = inputs.collect::<Result<_>>()?;
        let outputs =
            (0..plan.plan.outputs.len()).map(|index| or_placeholder(last(&instance.imprint.outputs, index)));
        Ok(Arguments { inputs, outputs: outputs.collect::<Result<_>>()?, scalars: plan.scalars.clone() })
    }
}

//! Updates a graph's most recently used instance after an edit, so that the next launch need not instantiate it.

use std::rc::{Rc, Weak};
use std::time::Instant;

use telegpu_compiler::Backend;
use telegpu_graph::inspection::{EditEffect, Edited};
use telegpu_graph::{Known, Result};
use telegpu_ipc::messages::{Detail, GraphUpdate, ProgramId};

use crate::instances::{Arguments, CachedPlan, Instance, Scratch};
use crate::key::Key;
use crate::worker::Worker;

const PLACEHOLDER_BYTES: u64 = 256;

impl<B: Backend> Worker<B> {
    /// Starts to make the plan that the edit will need. If it needs none, this returns the answer at once.
    pub(crate) fn plan_edit(&mut self, request: u64, update: &GraphUpdate) -> Result<Option<Detail>> {
        let Some(old_key) = self.cache.latest_key(update.old) else { return Ok(Some(Detail::None)) };
        let Some(key) = self.successor_key(update, &old_key)?.filter(|key| *key != old_key) else {
            return Ok(Some(Detail::None));
        };
        self.start_planning(request, ProgramId::Graph(update.new), key, None).map(|()| None)
    }

    /// Updates the cached instance for an edit. A failure here does not undo the edit: the next launch tries
    /// again, and reports it.
    pub(crate) fn edit(&mut self, update: &GraphUpdate) -> Edited {
        let start = Instant::now();
        let effect = self.carry_over(update).ok().flatten().unwrap_or(EditEffect::NotInstantiated);
        Edited { effect, time: start.elapsed() }
    }

    fn carry_over(&mut self, update: &GraphUpdate) -> Result<Option<EditEffect>> {
        let Some((old_key, mut old)) = self.cache.take_latest(update.old) else { return Ok(None) };
        let (Some(mut instance), Some(key)) = (old.instances.pop(), self.successor_key(update, &old_key)?)
        else {
            return Ok(None);
        };
        let (mut plan, fits) = if key == old_key {
            (old, true)
        } else {
            let plan = self.take_plan(ProgramId::Graph(update.new), &key)?;
            instance.captures.iter_mut().for_each(|capture| capture.needs_setup = true);
            let fits = plan.loaded.scratch_sizes() == old.loaded.scratch_sizes()
                && plan.loaded.plan.has_topology_of(&old.loaded.plan);
            drop(old);
            (plan, fits)
        };
        let arguments = self.latest_arguments(update, &instance, &plan)?;
        if !fits {
            instance = Instance::new(plan.loaded.segments.len());
        }
        let scratch = match instance.scratch() {
            Some(scratch) => scratch,
            None => {
                let Some(buffers) = self.try_allocate(&plan.loaded.scratch_sizes())? else { return Ok(None) };
                instance.move_to(Scratch::of(buffers)?)
            }
        };
        instance.rebind(arguments.binding_key());
        // The later segments follow at the next launch, each in its turn.
        let earlier = instance.captures[0].executable.clone();
        let executable = self.capture(&mut instance, &plan.loaded, 0, &scratch.bind(&arguments))?;
        let is_updated = earlier.is_some_and(|earlier| Rc::ptr_eq(&earlier, &executable));
        plan.instances.push(instance);
        self.cache.put(key, plan);
        Ok(Some(if is_updated { EditEffect::UpdatedInPlace } else { EditEffect::InstantiatedAgain }))
    }

    /// Returns the plan key of the edited graph, or `None` if it depends on an input that no launch has given yet.
    /// Edits only append inputs, so the old positions stay valid.
    fn successor_key(&self, update: &GraphUpdate, old: &Key) -> Result<Option<Rc<Key>>> {
        let mut inputs: Vec<Known> = Vec::new();
        for (input, bound) in update.bound.iter().enumerate() {
            inputs.push(match (bound, old.inputs.get(input)) {
                (Some(id), _) => self.tensors.get(*id)?.spec.clone().into(),
                (None, Some(known)) if !update.decides_shape[input] => known.spec.clone().into(),
                (None, Some(known)) if known.value.is_some() => known.clone(),
                (None, _) => return Ok(None),
            });
        }
        let aliased = (0..update.outputs).map(|output| old.aliased.get(output) == Some(&true)).collect();
        Ok(Some(Key::new(self.ledger.payer, ProgramId::Graph(update.new), inputs, aliased)))
    }

    /// Returns the arguments that the instance last ran with, updated with the new bindings. A freed tensor
    /// gets a placeholder, on which nothing runs, since a launch rebinds first.
    fn latest_arguments(
        &mut self,
        update: &GraphUpdate,
        instance: &Instance<B>,
        plan: &CachedPlan<B>,
    ) -> Result<Arguments<B>> {
        let mut placeholder: Option<Rc<B::Buffer>> = None;
        let bound: Vec<_> = update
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
            .map(|(index, bound)| or_placeholder(bound.or(last(&instance.binding_key.inputs, index))));
        let inputs = inputs.collect::<Result<_>>()?;
        let outputs = (0..plan.loaded.plan.outputs.len())
            .map(|index| or_placeholder(last(&instance.binding_key.outputs, index)));
        Ok(Arguments { inputs, outputs: outputs.collect::<Result<_>>()?, scalars: plan.scalars.clone() })
    }
}

//! From a run request to work on a stream, through the plan cache.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use telegpu_compute::plan::Plan;
use telegpu_compute::{Backend, Bindings, Work};
use telegpu_graph::{Graph, Result, refuse};

use crate::cache::{CachedPlan, Imprint, Instance, Key, Scratch};
use crate::messages::{Run, Source, TensorId};
use crate::streams::JobRef;
use crate::worker::Worker;

/// What differs between the runs of one plan.
struct Arguments<B: Backend> {
    inputs: Vec<Rc<B::Buffer>>,
    outputs: Vec<Rc<B::Buffer>>,
    scalars: Rc<[f64]>,
}

impl<B: Backend> Arguments<B> {
    fn with(self, scratch: &Scratch<B>) -> Bindings<B::Buffer> {
        scratch.bind(self.inputs, self.outputs, self.scalars)
    }
}

impl<B: Backend + 'static> Worker<B> {
    pub(crate) fn launch(&mut self, request: u64, run: &Run) -> Result<()> {
        let specs =
            run.inputs.iter().map(|&id| Ok(self.tensors.get(id)?.spec.clone())).collect::<Result<_>>()?;
        let aliased = run.outputs.iter().map(|output| run.inputs.contains(output)).collect();
        let key = Key::new(run.source, specs, aliased);
        let mut plan = match self.cache.take(&key) {
            Some(plan) => plan,
            None => self.plan(run.source, &key)?,
        };
        let job = self.start_plan(request, run, &mut plan);
        self.cache.put(key, plan);
        self.tensors.record(&job?, &run.inputs, &run.outputs);
        Ok(())
    }

    fn plan(&self, source: Source, key: &Key) -> Result<CachedPlan<B>> {
        let graph = match source {
            Source::Gemm(gemm) => Arc::new(Graph::of_gemm(gemm, &key.inputs)),
            Source::Graph(id) => match self.graphs.get(&id) {
                Some(graph) => graph.clone(),
                None => refuse!(Internal, "the worker has no {id:?}"),
            },
        };
        let plan = Plan::new(&graph, &key.inputs, &key.aliased)?;
        Ok(CachedPlan {
            steps: plan.steps.len(),
            outputs: plan.outputs.clone(),
            scratch_bytes: plan.scratch_bytes.clone(),
            scalars: plan.scalars.as_slice().into(),
            compiled: self.backend.compile(plan)?,
            has_run: false,
            instances: Vec::new(),
            overwritten: VecDeque::new(),
        })
    }

    fn start_plan(&mut self, request: u64, run: &Run, plan: &mut CachedPlan<B>) -> Result<JobRef<B>> {
        let fresh_scratch = self.admit(run, plan)?;
        let buffers = |ids: &[TensorId]| {
            ids.iter().map(|&id| Ok(self.tensors.get(id)?.buffer.clone())).collect::<Result<_>>()
        };
        let scalars = match run.source {
            Source::Gemm(gemm) => Rc::from([gemm.alpha, gemm.beta]),
            Source::Graph(_) => plan.scalars.clone(),
        };
        let arguments = Arguments { inputs: buffers(&run.inputs)?, outputs: buffers(&run.outputs)?, scalars };
        let mut after = self.tensors.conflicts(&run.inputs, &run.outputs);

        // A capture costs as much as many launches, so a GEMM must repeat to earn one.
        let is_new_gemm =
            matches!(run.source, Source::Gemm(_)) && !std::mem::replace(&mut plan.has_run, true);
        if let Some(scratch) = fresh_scratch.as_ref().filter(|_| is_new_gemm && run.times == 1) {
            let bindings = Rc::new(arguments.with(scratch));
            self.cache.counters.direct_runs += 1;
            let work = Work::Run { program: &plan.compiled.program, bindings: &bindings };
            return self.start(request, &after, work, bindings.clone());
        }

        let (mut instance, bindings) = self.bind_instance(plan, arguments, fresh_scratch)?;
        after.push(instance.last_job.clone());
        let work = Work::Replay { instance: &*instance.executable, times: run.times };
        let job = self.start(request, &after, work, (bindings, instance.executable.clone()))?;
        self.cache.counters.replays += u64::from(run.times);
        instance.last_job = job.clone();
        plan.instances.push(instance);
        Ok(job)
    }

    /// Allocates the outputs that have no memory and, if the plan has no instance, scratch.
    fn admit(&mut self, run: &Run, plan: &CachedPlan<B>) -> Result<Option<Scratch<B>>> {
        let new_outputs: Vec<_> =
            run.outputs.iter().zip(&plan.outputs).filter(|&(&id, _)| !self.tensors.has_memory(id)).collect();
        let mut sizes: Vec<u64> = new_outputs.iter().map(|(_, spec)| spec.bytes()).collect();
        if plan.instances.is_empty() {
            sizes.extend(scratch_sizes(plan));
        }
        let mut buffers = self.allocate(&sizes, || match plan.outputs.as_slice() {
            [output] => format!("computing a {output} result"),
            outputs => format!("computing {} results", outputs.len()),
        })?;
        let scratch = into_scratch(buffers.split_off(new_outputs.len()));
        for ((&id, spec), buffer) in new_outputs.into_iter().zip(buffers) {
            self.tensors.insert(id, spec.clone(), buffer);
        }
        Ok(scratch)
    }

    /// Takes an instance out of the plan, or makes one, with exactly these arguments frozen in.
    fn bind_instance(
        &mut self,
        plan: &mut CachedPlan<B>,
        arguments: Arguments<B>,
        mut scratch: Option<Scratch<B>>,
    ) -> Result<(Instance<B>, Bindings<B::Buffer>)> {
        let imprint = Imprint::new(&arguments.inputs, &arguments.outputs, &arguments.scalars);
        if let Some(index) = plan.instances.iter().position(|instance| instance.imprint == imprint) {
            let instance = plan.instances.remove(index);
            let bindings = arguments.with(&instance.scratch);
            return Ok((instance, bindings));
        }
        if scratch.is_none() && plan.should_grow(&imprint, &self.cache.limits) {
            scratch = self.try_allocate(&scratch_sizes(plan).collect::<Vec<_>>())?.and_then(into_scratch);
        }
        if let Some(scratch) = scratch {
            let bindings = arguments.with(&scratch);
            let executable = self.instantiate(plan, &bindings)?;
            return Ok((Instance { executable, scratch, imprint, last_job: Weak::new() }, bindings));
        }

        let mut instance = plan.instances.remove(plan.idle_instance().unwrap_or(0));
        let bindings = arguments.with(&instance.scratch);
        if self.backend.update(&instance.executable, &plan.compiled.program, &bindings)? {
            self.cache.counters.updates += 1;
        } else {
            instance.executable = self.instantiate(plan, &bindings)?;
        }
        plan.overwritten.push_front(std::mem::replace(&mut instance.imprint, imprint));
        plan.overwritten.truncate(self.cache.limits.instances_per_plan);
        Ok((instance, bindings))
    }

    fn instantiate(
        &mut self,
        plan: &CachedPlan<B>,
        bindings: &Bindings<B::Buffer>,
    ) -> Result<Rc<B::Instance>> {
        self.cache.counters.instantiations += 1;
        self.backend.instantiate(&plan.compiled.program, bindings).map(Rc::new)
    }
}

fn scratch_sizes<B: Backend>(plan: &CachedPlan<B>) -> impl Iterator<Item = u64> {
    plan.scratch_bytes.iter().copied().chain([plan.compiled.workspace_bytes])
}

fn into_scratch<B: Backend>(mut buffers: Vec<Rc<B::Buffer>>) -> Option<Scratch<B>> {
    buffers.pop().map(|workspace| Scratch { buffers, workspace })
}

//! Begins a run of a launch: it finds the plan in the cache, allocates the memory, and picks an instance.

use std::rc::Rc;

use telegpu_compiler::ir::Plan;
use telegpu_compiler::{Backend, Work};
use telegpu_graph::{Result, refuse};
use telegpu_ipc::messages::{LaunchId, ProgramId, Run, TensorId};

use crate::instances::{Arguments, CachedPlan, Instance, OpenRun, Scratch};
use crate::prepared::Prepared;
use crate::streams::{JobRef, Purpose, Runs};
use crate::verdict::Verdict;
use crate::worker::Worker;

impl<B: Backend> Worker<B> {
    /// Starts a run's first segment. Returns its job if that is the whole run, and identical runs may be merged with it.
    pub(crate) fn launch(
        &mut self,
        request: u64,
        launch: &Rc<Prepared>,
        run: Run,
    ) -> Result<Option<JobRef<B>>> {
        let key = launch.key(&self.tensors)?;
        let cached = self.cache.take(key);
        let is_cache_hit = cached.is_some();
        let mut plan = cached.map_or_else(|| self.take_plan(launch.definition.program, key), Ok)?;
        let job =
            self.tune(&mut plan).and_then(|()| self.begin(request, launch, run, &mut plan, is_cache_hit));
        // Refused launches must not fill the cache, and push out the plans of those that run.
        if is_cache_hit || job.is_ok() {
            self.cache.put(key.clone(), plan);
        }
        job
    }

    /// Gives the launch's plan one more instance, ahead of its first run.
    pub(crate) fn instantiate_ahead(&mut self, launch: &Prepared) -> Result<()> {
        let key = launch.key(&self.tensors)?;
        let mut plan =
            self.cache.take(key).map_or_else(|| self.take_plan(launch.definition.program, key), Ok)?;
        let added = self.as_plan_owner(launch, |worker| worker.add_instance(launch, &mut plan));
        self.cache.put(key.clone(), plan);
        added
    }

    fn add_instance(&mut self, launch: &Prepared, plan: &mut CachedPlan<B>) -> Result<()> {
        if !plan.instances.is_empty() && !plan.has_room(&self.cache.limits) {
            return Ok(());
        }
        let buffers = self.allocate(&plan.loaded.scratch_sizes(), || "a run's scratch".to_owned())?;
        let arguments = self.arguments(launch, self.buffers(&launch.definition.inputs)?, plan)?;
        let mut instance = Instance::new(plan.loaded.segments.len());
        instance.rebind(arguments.binding_key());
        let bindings = instance.move_to(Scratch::of(buffers)?).bind(&arguments);
        for segment in 0..plan.loaded.segments.len() {
            self.capture(&mut instance, &plan.loaded, segment, &bindings)?;
        }
        plan.instances.push(instance);
        Ok(())
    }

    pub(crate) fn prepared(&self, id: LaunchId) -> Result<Rc<Prepared>> {
        match self.launches.get(&id) {
            Some(launch) => Ok(launch.clone()),
            None => refuse!(Internal, "the worker has no {id:?}"),
        }
    }

    pub(crate) fn buffers(&self, ids: &[TensorId]) -> Result<Vec<Rc<B::Buffer>>> {
        let mut buffers = Vec::with_capacity(ids.len());
        for &id in ids {
            buffers.push(self.tensors.get(id)?.buffer.clone());
        }
        Ok(buffers)
    }

    fn arguments(
        &self,
        launch: &Prepared,
        inputs: Vec<Rc<B::Buffer>>,
        plan: &CachedPlan<B>,
    ) -> Result<Arguments<B>> {
        Ok(Arguments {
            inputs,
            outputs: self.tensors.memory_of(&launch.definition.outputs)?,
            scalars: launch.scalars.as_ref().unwrap_or(&plan.scalars).clone(),
        })
    }

    /// Charges what `work` allocates to the owner of the launch's plan.
    fn as_plan_owner<T>(&mut self, launch: &Prepared, work: impl FnOnce(&mut Self) -> T) -> T {
        let payer = std::mem::replace(&mut self.ledger.payer, launch.definition.plan_owner);
        let outcome = work(self);
        self.ledger.payer = payer;
        outcome
    }

    fn begin(
        &mut self,
        request: u64,
        launch: &Rc<Prepared>,
        run: Run,
        plan: &mut CachedPlan<B>,
        is_cache_hit: bool,
    ) -> Result<Option<JobRef<B>>> {
        let loaded = plan.loaded.clone();
        // The verdicts are taken now, since waiting for memory may close them.
        let sources = self.tensors.open_verdicts(&launch.definition.inputs);
        // A caller's kernel may trust its operands, so it never sees what a failed launch has left. Such a worker is private.
        while loaded.has_callers_kernels && sources.iter().any(|source| source.is_open()) {
            self.wait_for_a_job()?;
        }
        // The inputs come first. One that has failed may also be an output, and giving that memory would hide its failure.
        let inputs = self.buffers(&launch.definition.inputs)?;
        let can_fail = !sources.is_empty() || !loaded.plan.checks.is_empty();
        let verdict =
            can_fail.then(|| Verdict::new(loaded.segments.len(), sources, self.watch_of(request, launch)));
        // Scratch that only a running job holds must outlast the wait for memory.
        let _lent_scratch = plan.instances.iter().find_map(Instance::scratch);
        let mut fresh_scratch =
            self.as_plan_owner(launch, |worker| worker.admit(&launch.definition.outputs, &inputs, plan))?;
        let arguments = self.arguments(launch, inputs, plan)?;
        let after = self.tensors.conflicts(&launch.definition.inputs, &launch.writes);

        // Capturing a CUDA graph costs as much as many launches, so a GEMM runs directly the first time.
        let is_gemm = matches!(launch.definition.program, ProgramId::Gemm(_));
        let is_new = !std::mem::replace(&mut plan.has_run, true);
        let runs_directly = is_gemm && is_new && run.times == 1 && loaded.segments.len() == 1;
        if let Some(scratch) = fresh_scratch.take_if(|_| runs_directly) {
            let bindings = Rc::new(scratch.bind(&arguments));
            let work = Work::Run {
                program: &loaded.segments[0].program,
                bindings: &bindings,
                tasks: 0..loaded.tasks,
            };
            let runs = Runs { loaded: loaded.clone(), run, verdict: verdict.clone(), is_cache_hit };
            let job = self.start(Purpose::Run(request, runs), after, work, bindings.clone())?;
            self.cache.counters.direct_runs += 1;
            self.record_run(launch, &job, verdict.as_ref());
            return Ok(Some(job));
        }

        let (instance, scratch) =
            self.as_plan_owner(launch, |worker| worker.pick_instance(plan, &arguments, fresh_scratch))?;
        let memory = Rc::new((arguments, scratch));
        let mut open = OpenRun { launch: launch.clone(), loaded, instance, memory, verdict, is_cache_hit };
        let job = self.start_segment(request, &mut open, run, after)?;
        if open.loaded.segments.len() > 1 {
            self.open_runs.insert(run.launch, open);
            return Ok(None);
        }
        self.record_run(launch, &job, open.verdict.as_ref());
        plan.instances.push(open.instance);
        // Merged runs share one answer, and of those that change what they read, only some may have failed.
        Ok((open.loaded.plan.checks.is_empty() || !launch.reads_what_it_writes()).then_some(job))
    }

    /// Gives the outputs memory, from a donated input or else anew if they have none. If no instance of the plan has
    /// scratch, it allocates that too.
    fn admit(
        &mut self,
        outputs: &[TensorId],
        inputs: &[Rc<B::Buffer>],
        plan: &CachedPlan<B>,
    ) -> Result<Option<Scratch<B>>> {
        let Plan { outputs: specs, donors, .. } = &plan.loaded.plan;
        for ((&id, spec), donor) in outputs.iter().zip(specs).zip(donors) {
            if let Some(donor) = *donor {
                self.tensors.insert(id, spec.clone(), inputs[donor].clone());
            }
        }
        let needs_scratch = !plan.instances.iter().any(Instance::has_scratch);
        if !needs_scratch && outputs.iter().all(|&id| self.tensors.has_memory(id)) {
            return Ok(None);
        }
        let new_outputs: Vec<_> =
            outputs.iter().zip(specs).filter(|&(&id, _)| !self.tensors.has_memory(id)).collect();
        let mut sizes: Vec<u64> = new_outputs.iter().map(|(_, spec)| spec.bytes()).collect();
        if needs_scratch {
            sizes.extend(plan.loaded.scratch_sizes());
        }
        let mut buffers = self.allocate(&sizes, || match specs.as_slice() {
            [] => "running the graph".to_owned(),
            [output] => format!("computing a {output} result"),
            outputs => format!("computing {} results", outputs.len()),
        })?;
        let scratch = buffers.split_off(new_outputs.len());
        for ((&id, spec), buffer) in new_outputs.into_iter().zip(buffers) {
            self.tensors.insert(id, spec.clone(), buffer);
        }
        needs_scratch.then(|| Scratch::of(scratch)).transpose()
    }

    /// Takes an instance out of the plan, or makes one, and binds it to these arguments.
    fn pick_instance(
        &mut self,
        plan: &mut CachedPlan<B>,
        arguments: &Arguments<B>,
        mut fresh_scratch: Option<Scratch<B>>,
    ) -> Result<(Instance<B>, Rc<Scratch<B>>)> {
        if fresh_scratch.is_none() {
            plan.instances.retain(Instance::has_scratch);
        }
        let mut instance =
            match plan.instances.iter().position(|instance| instance.binding_key.is_of(arguments)) {
                Some(index) => plan.instances.remove(index),
                None => self.rebind_an_instance(plan, arguments, &mut fresh_scratch)?,
            };
        match fresh_scratch.map(|scratch| instance.move_to(scratch)).or_else(|| instance.scratch()) {
            Some(scratch) => Ok((instance, scratch)),
            None => refuse!(Internal, "an instance has lost its scratch"),
        }
    }

    fn rebind_an_instance(
        &mut self,
        plan: &mut CachedPlan<B>,
        arguments: &Arguments<B>,
        fresh_scratch: &mut Option<Scratch<B>>,
    ) -> Result<Instance<B>> {
        // New tensors often get the addresses of those that were just freed.
        let binding_key = arguments.binding_key();
        if let Some(index) = plan.instances.iter().position(|instance| instance.binding_key == binding_key) {
            let mut instance = plan.instances.remove(index);
            instance.binding_key = binding_key;
            return Ok(instance);
        }
        let mut grows = plan.instances.is_empty();
        if fresh_scratch.is_none() && plan.should_grow(&binding_key, &self.cache.limits) {
            *fresh_scratch = self.try_allocate(&plan.loaded.scratch_sizes())?.map(Scratch::of).transpose()?;
            grows |= fresh_scratch.is_some();
        }
        if grows {
            let mut instance = Instance::new(plan.loaded.segments.len());
            instance.rebind(binding_key);
            return Ok(instance);
        }
        let mut instance = plan.instances.remove(plan.idle_instance().unwrap_or(0));
        plan.overwritten.push_front(instance.rebind(binding_key));
        plan.overwritten.truncate(self.cache.limits.instances_per_plan);
        Ok(instance)
    }
}

//! Puts a run's segments on the device, one for each request. The run owns its instance from the first to the last.

use std::rc::Rc;
use std::time::Duration;

use telegpu_compiler::{Backend, Bindings, Work};
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_ipc::messages::{FromWorker, LaunchId, Run};

use crate::instances::{Instance, OpenRun};
use crate::loading::Loaded;
use crate::prepared::Prepared;
use crate::streams::{JobRef, Purpose, Runs};
use crate::verdict::Verdict;
use crate::worker::Worker;

impl<B: Backend> Worker<B> {
    /// Starts a segment after the first.
    pub(crate) fn go_on(&mut self, request: u64, run: Run) -> Result<()> {
        let Some(mut open) = self.open_runs.remove(&run.launch) else {
            let cause = Reason::Cancelled.error("an earlier part of the launch was refused");
            return self
                .front
                .send(&FromWorker::Refused(request, cause, Duration::ZERO))
                .map_err(Error::internal);
        };
        let started = self.start_segment(request, &mut open, run, Vec::new());
        match &started {
            Ok(job) if run.segment as usize + 1 == open.loaded.segments.len() => {
                self.record_run(&open.launch, job, open.verdict.as_ref());
                self.close(open);
            }
            Ok(_) => drop(self.open_runs.insert(run.launch, open)),
            Err(_) => self.break_off(open),
        }
        started.map(drop)
    }

    pub(crate) fn abandon(&mut self, launch: LaunchId) {
        self.open_inspections.remove(&launch);
        if let Some(open) = self.open_runs.remove(&launch) {
            self.break_off(open);
        }
    }

    /// Later work on the run's tensors must still wait for the segments that have been started.
    fn break_off(&mut self, open: OpenRun<B>) {
        self.tensors.record(&open.instance.last_job, &open.launch.definition.inputs, &open.launch.writes);
        self.close(open);
    }

    /// Gives the instance back to its plan, unless that has been evicted meanwhile.
    fn close(&mut self, OpenRun { launch, loaded, instance, .. }: OpenRun<B>) {
        let Ok(key) = launch.key(&self.tensors) else { return };
        let Some(mut plan) = self.cache.remove(key) else { return };
        if Rc::ptr_eq(&plan.loaded, &loaded) && plan.instances.len() < self.cache.limits.instances_per_plan {
            plan.instances.push(instance);
        }
        self.cache.put(key.clone(), plan);
    }

    /// Notes that the launch's tensors are in use by the job that ends its run.
    pub(crate) fn record_run(&mut self, launch: &Prepared, job: &JobRef<B>, verdict: Option<&Rc<Verdict>>) {
        self.tensors.record(job, &launch.definition.inputs, &launch.writes);
        self.tensors.set_verdict(&launch.at_stake, verdict);
    }

    pub(crate) fn start_segment(
        &mut self,
        request: u64,
        OpenRun { loaded, instance, memory, verdict, is_cache_hit, .. }: &mut OpenRun<B>,
        run: Run,
        mut after: Vec<JobRef<B>>,
    ) -> Result<JobRef<B>> {
        let segment = run.segment as usize;
        let (arguments, scratch) = &**memory;
        let Some(capture) = instance.captures.get(segment) else {
            refuse!(Internal, "the plan has no such segment")
        };
        let executable = match &capture.executable {
            Some(executable) if !capture.is_stale => executable.clone(),
            _ => self.capture(instance, loaded, segment, &scratch.bind(arguments))?,
        };
        let setup = loaded.plan.segments[segment].setup;
        if setup > 0 && instance.captures[segment].needs_setup {
            let bindings = Rc::new(scratch.bind(arguments));
            let work = Work::Run {
                program: &loaded.segments[segment].program,
                bindings: &bindings,
                tasks: 0..setup,
            };
            let in_use = (bindings.clone(), loaded.clone());
            instance.last_job = self.start(Purpose::Setup, vec![instance.last_job.clone()], work, in_use)?;
            instance.captures[segment].needs_setup = false;
        }
        if instance.last_job.strong_count() > 0 {
            after.push(instance.last_job.clone());
        }
        let status =
            scratch.buffers.last().filter(|_| !loaded.plan.checks.is_empty()).map(|status| &**status);
        let work = Work::Replay { instance: &*executable, times: run.times, status };
        let runs =
            Runs { loaded: loaded.clone(), run, verdict: verdict.clone(), is_cache_hit: *is_cache_hit };
        instance.last_job =
            self.start(Purpose::Run(request, runs), after, work, (memory.clone(), executable.clone()))?;
        self.cache.counters.replays += if segment == 0 { run.times.into() } else { 0 };
        Ok(instance.last_job.clone())
    }

    /// Brings a segment's capture up to date, in place if the device can do that. The counters go by the first segment.
    pub(crate) fn capture(
        &mut self,
        instance: &mut Instance<B>,
        loaded: &Loaded<B>,
        segment: usize,
        bindings: &Bindings<B::Buffer>,
    ) -> Result<Rc<B::Instance>> {
        let program = &loaded.segments[segment].program;
        let capture = &mut instance.captures[segment];
        let counted = u64::from(segment == 0);
        let executable = match capture.executable.take() {
            Some(executable) if self.backend.update(&executable, program, bindings)? => {
                self.cache.counters.updates += counted;
                executable
            }
            _ => {
                self.cache.counters.instantiations += counted;
                Rc::new(self.backend.instantiate(program, bindings)?)
            }
        };
        capture.is_stale = false;
        Ok(capture.executable.insert(executable).clone())
    }
}

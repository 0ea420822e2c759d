//! Makes an instance apart from the cache, to describe it and time its tasks.

use std::ops::Range;
use std::time::Duration;

use telegpu_compute::{Backend, Bindings, Work};
use telegpu_graph::inspection::RunningGraph;
use telegpu_graph::{Result, TensorSpec, refuse};

use crate::cache::{Arguments, CachedPlan, Key, Scratch};
use crate::messages::{PROFILE_ROUNDS, Run, Source};
use crate::worker::Worker;

impl<B: Backend + 'static> Worker<B> {
    pub(crate) fn inspect(&mut self, run: &Run, profiles: bool) -> Result<RunningGraph> {
        let Source::Graph(id) = run.source else { refuse!(Internal, "only a graph can be inspected") };
        let graph = self.graph(id)?;
        let plan = self.plan(
            run.source,
            &Key::new(
                self.ledger.payer,
                run.source,
                self.key(run)?.inputs,
                vec![false; graph.outputs().len()],
            ),
        )?;
        let sizes =
            Vec::from_iter(plan.plan.outputs.iter().map(TensorSpec::bytes).chain(plan.scratch_sizes()));
        let mut outputs = self.allocate(&sizes, || "inspecting the graph".to_owned())?;
        let Some(scratch) = Scratch::<B>::of(outputs.split_off(plan.plan.outputs.len())) else {
            refuse!(Internal, "there is no workspace")
        };
        let bindings = scratch.bind(&Arguments {
            inputs: self.buffers(&run.inputs)?,
            outputs,
            scalars: plan.scalars.clone(),
        });

        let mut nodes = self.backend.nodes(&self.backend.instantiate(&plan.compiled.program, &bindings)?)?;
        let mut times = if profiles { self.profile(&plan, &bindings)? } else { Vec::new() };
        for (task, node) in nodes.iter_mut().rev() {
            node.origins =
                plan.plan.tasks[*task].origins.iter().map(|&value| graph.name(value).to_owned()).collect();
            node.time = times.get_mut(*task).and_then(Option::take);
        }
        Ok(RunningGraph {
            nodes: nodes.into_iter().map(|(_, node)| node).collect(),
            scratch_bytes: plan.scratch_sizes().iter().sum(),
        })
    }

    /// Each task's least time, alone on the device but for long runs. The first round also loads the kernels.
    fn profile(
        &mut self,
        plan: &CachedPlan<B>,
        bindings: &Bindings<B::Buffer>,
    ) -> Result<Vec<Option<Duration>>> {
        while self.streams.has_short_jobs(None) {
            self.wait_for_a_job()?;
        }
        let stream = self.backend.stream()?;
        let run = |tasks: Range<usize>| {
            let fence = self.backend.enqueue(
                &stream,
                &[],
                Work::Run { program: &plan.compiled.program, bindings, tasks },
            )?;
            loop {
                match self.backend.poll(&fence)? {
                    Some(finished) => return Ok(finished.device_time),
                    None => std::thread::yield_now(),
                }
            }
        };
        run(0..plan.plan.setup)?;
        let mut times = vec![None; plan.plan.tasks.len()];
        for task in (0..PROFILE_ROUNDS).flat_map(|_| plan.plan.body()) {
            times[task] = Some(run(task..task + 1)?.min(times[task].unwrap_or(Duration::MAX)));
        }
        Ok(times)
    }
}

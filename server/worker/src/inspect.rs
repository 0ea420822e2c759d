//! Describes a graph's plan and times its tasks, one segment for each request, using instances that are not cached.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use telegpu_compiler::ir::Segment;
use telegpu_compiler::{Backend, Bindings, Work};
use telegpu_graph::inspection::{RunningGraph, RunningNode};
use telegpu_graph::{Graph, Result, TensorSpec, refuse};
use telegpu_ipc::messages::{LaunchId, PROFILE_ROUNDS, ProgramId};

use crate::instances::{Arguments, OpenInspection, Scratch};
use crate::key::Key;
use crate::worker::Worker;

impl<B: Backend> Worker<B> {
    /// The nodes are numbered within their segment, and a kernel's source comes only with the first segment that runs it.
    pub(crate) fn inspect(
        &mut self,
        launch: LaunchId,
        number: usize,
        profiles: bool,
    ) -> Result<RunningGraph> {
        let mut open = match self.open_inspections.remove(&launch) {
            Some(open) => open,
            None if number == 0 => self.begin_inspection(launch)?,
            None => refuse!(Cancelled, "an earlier part of the inspection was refused"),
        };
        let OpenInspection { graph, loaded, bindings, shown_kernels } = &mut open;
        let segment = &loaded.plan.segments[number];
        let program = &loaded.segments[number].program;
        let times = if profiles { self.profile(segment, program, bindings)? } else { Vec::new() };
        let nodes = self.backend.nodes(&self.backend.instantiate(program, bindings)?)?;
        let nodes = self.annotate(nodes, graph.decoded()?, segment, times);

        // The sources come in the order of their first nodes, and without those of kernels that only the setup runs.
        let all_sources = self.backend.sources(program).into_iter();
        let mut by_kernel =
            HashMap::<_, _>::from_iter(all_sources.map(|source| (source.kernel.clone(), source)));
        let sources = nodes.iter().filter_map(|node| by_kernel.remove(&node.kernel));
        let sources = sources.filter(|source| shown_kernels.insert(source.kernel.clone())).collect();
        let notes = self.backend.notes(program);
        let scratch_bytes = loaded.scratch_bytes() + loaded.workspace_bytes;
        if number + 1 < loaded.segments.len() {
            self.open_inspections.insert(launch, open);
        }
        Ok(RunningGraph { nodes, scratch_bytes, sources, notes })
    }

    fn begin_inspection(&mut self, launch: LaunchId) -> Result<OpenInspection<B>> {
        let launch = self.prepared(launch)?;
        let program = launch.definition.program;
        let ProgramId::Graph(id) = program else { refuse!(Internal, "only a graph can be inspected") };
        let graph = self.graphs.get(id)?;
        let inputs = launch.key(&self.tensors)?.inputs.clone();
        let key = Key::new(self.ledger.payer, program, inputs, vec![false; graph.decoded()?.outputs().len()]);
        let cached = self.cache.peek_mut(&key).map(|plan| plan.loaded.clone());
        let loaded = cached.map_or_else(|| self.take_plan(program, &key).map(|plan| plan.loaded), Ok)?;

        let specs = &loaded.plan.outputs;
        let sizes = Vec::from_iter(specs.iter().map(TensorSpec::bytes).chain(loaded.scratch_sizes()));
        let mut outputs = self.allocate(&sizes, || "inspecting the graph".to_owned())?;
        let bindings = Scratch::<B>::of(outputs.split_off(specs.len()))?.bind(&Arguments {
            inputs: self.buffers(&launch.definition.inputs)?,
            outputs,
            scalars: Rc::from(loaded.plan.scalars.as_slice()),
        });
        Ok(OpenInspection { graph, loaded, bindings, shown_kernels: HashSet::new() })
    }

    /// Gives each node its origins, and the last node of each task that task's time.
    fn annotate(
        &self,
        mut nodes: Vec<(usize, RunningNode)>,
        graph: &Graph,
        segment: &Segment,
        mut times: Vec<Option<Duration>>,
    ) -> Vec<RunningNode> {
        let peak_bandwidth = (!times.is_empty()).then(|| self.backend.describe().peak_bandwidth).flatten();
        for (number, node) in nodes.iter_mut().rev() {
            let task = &segment.tasks[*number];
            node.origins = task.origins.iter().map(|&value| graph.name(value).to_owned()).collect();
            node.time = times.get_mut(*number).and_then(Option::take);
            let possible_bytes = node.time.zip(peak_bandwidth).map(|(time, peak)| time.as_secs_f64() * peak);
            let bytes = possible_bytes.and_then(|_| task.step.bytes_moved());
            node.bandwidth_share = bytes.zip(possible_bytes).map(|(bytes, possible)| bytes / possible);
        }
        nodes.into_iter().map(|(_, node)| node).collect()
    }

    /// Returns each task's shortest time over several rounds, since the first also loads the kernels. It
    /// waits for short jobs to end first, but not for long runs.
    fn profile(
        &mut self,
        segment: &Segment,
        program: &B::Program,
        bindings: &Bindings<B::Buffer>,
    ) -> Result<Vec<Option<Duration>>> {
        while self.streams.has_short_jobs(None) {
            self.wait_for_a_job()?;
        }
        let stream = self.backend.stream()?;
        let run = |tasks: Range<usize>| {
            let fence = self.backend.enqueue(&stream, &[], Work::Run { program, bindings, tasks })?;
            loop {
                match self.backend.poll(&fence)? {
                    Some(finished) => return Ok(finished.device_time),
                    None => std::thread::yield_now(),
                }
            }
        };
        run(0..segment.setup)?;
        let mut times = vec![None; segment.tasks.len()];
        for task in (0..PROFILE_ROUNDS).flat_map(|_| segment.body()) {
            times[task] = Some(run(task..task + 1)?.min(times[task].unwrap_or(Duration::MAX)));
        }
        Ok(times)
    }
}

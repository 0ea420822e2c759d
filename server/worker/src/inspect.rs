//! Describes a graph's plan and times its tasks, using an instance that is not cached.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use telegpu_compiler::ir::Segment;
use telegpu_compiler::{Backend, Bindings, Work};
use telegpu_graph::inspection::{RunningGraph, RunningNode};
use telegpu_graph::{Graph, Result, TensorSpec, refuse};
use telegpu_ipc::messages::{PROFILE_ROUNDS, ProgramId};

use crate::instances::{Arguments, Scratch};
use crate::key::Key;
use crate::loading::{Loaded, LoadedSegment};
use crate::prepared::Prepared;
use crate::worker::Worker;

impl<B: Backend + 'static> Worker<B> {
    pub(crate) fn inspect(&mut self, launch: &Prepared, profiles: bool) -> Result<RunningGraph> {
        let program = launch.definition.program;
        let ProgramId::Graph(id) = program else { refuse!(Internal, "only a graph can be inspected") };
        let sent = self.graphs.get(id)?;
        let graph = sent.decoded()?;
        let inputs = launch.key(&self.tensors)?.inputs.clone();
        let key = Key::new(self.ledger.payer, program, inputs, vec![false; graph.outputs().len()]);
        let cached = self.take_plan(program, &key)?;
        let Loaded { plan, segments, .. } = &*cached.loaded;
        let scratch_sizes = cached.loaded.scratch_sizes();
        let sizes = Vec::from_iter(plan.outputs.iter().map(TensorSpec::bytes).chain(scratch_sizes.clone()));
        let mut outputs = self.allocate(&sizes, || "inspecting the graph".to_owned())?;
        let bindings = Scratch::<B>::of(outputs.split_off(plan.outputs.len()))?.bind(&Arguments {
            inputs: self.buffers(&launch.definition.inputs)?,
            outputs,
            scalars: cached.scalars.clone(),
        });

        let mut all_nodes = Vec::new();
        let mut sources = HashMap::new();
        let mut latest = 0;
        for (segment, LoadedSegment { program, .. }) in plan.segments.iter().zip(segments) {
            let times = if profiles { self.profile(segment, program, &bindings)? } else { Vec::new() };
            let nodes = self.backend.nodes(&self.backend.instantiate(program, &bindings)?)?;
            append(&mut all_nodes, &mut latest, self.annotate(nodes, graph, segment, times));
            sources.extend(
                self.backend.sources(program).into_iter().map(|source| (source.kernel.clone(), source)),
            );
        }
        // The sources come in the order of their first nodes, and without those of kernels that only the setup runs.
        let sources = all_nodes.iter().filter_map(|node| sources.remove(&node.kernel)).collect();
        Ok(RunningGraph { nodes: all_nodes, scratch_bytes: scratch_sizes.iter().sum(), sources })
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

/// Adds a segment's nodes. Its first ones wait for the last ones of the segment before, which starts at `latest`.
fn append(all: &mut Vec<RunningNode>, latest: &mut u32, nodes: Vec<RunningNode>) {
    let first = all.len() as u32;
    let mut ends = BTreeSet::from_iter(*latest..first);
    all[*latest as usize..].iter().flat_map(|node| &node.after).for_each(|earlier| _ = ends.remove(earlier));
    for mut node in nodes {
        node.after.iter_mut().for_each(|earlier| *earlier += first);
        if node.after.is_empty() {
            node.after.extend(&ends);
        }
        all.push(node);
        *latest = first;
    }
}

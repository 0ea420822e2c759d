//! A program as an instantiated CUDA graph, and changing it in place.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;

use telegpu_compiler::{Bindings, Buffer};
use telegpu_graph::inspection::RunningNode;
use telegpu_graph::{Reason, Result};

use crate::driver::{DeviceBuffer, Graph, GraphExec, Node, Stream};
use crate::program::{Launcher, Program};

/// Past one changed task in this many, capturing the whole again is cheaper than each by itself.
const PATCHED_SHARE: usize = 4;

pub struct Instance {
    pub exec: GraphExec,
    /// The instance's nodes are named by those of the graph that it was made from.
    original: Capture,
    /// That graph refers to this program's kernels.
    original_program: Rc<Program>,
    captured: RefCell<(Rc<Program>, Vec<Vec<u64>>)>,
}

impl Instance {
    pub fn has_exclusive_tasks(&self) -> bool {
        self.captured.borrow().0.has_exclusive_tasks
    }
}

struct Capture {
    graph: Graph,
    /// For each task, its nodes, each after those that it waits for. Empty if they could not be traced.
    nodes: Vec<Vec<Node>>,
}

/// Captures programs as CUDA graphs, on a stream that runs nothing.
pub struct Recorder<'a> {
    pub launcher: &'a Launcher,
    pub stream: &'a Stream,
}

impl Recorder<'_> {
    pub fn instantiate(&self, program: &Rc<Program>, bindings: &Bindings<DeviceBuffer>) -> Result<Instance> {
        let original = self.capture(program, program.segment.body(), bindings)?;
        let captured = RefCell::new((program.clone(), arguments(program, bindings)));
        Ok(Instance {
            exec: original.graph.instantiate()?,
            original,
            original_program: program.clone(),
            captured,
        })
    }

    /// The new program must have the old one's topology.
    pub fn update(
        &self,
        instance: &Instance,
        program: &Rc<Program>,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<bool> {
        let (old, old_arguments) = instance.captured.replace_with(|_| (program.clone(), Vec::new()));
        let arguments = arguments(program, bindings);
        let pairs = program.segment.body().zip(old.segment.body()).enumerate();
        let changed = Vec::from_iter(pairs.filter(|&(index, (task, old_task))| {
            let is_same_step = Rc::ptr_eq(program, &old)
                || program.segment.tasks[task].step == old.segment.tasks[old_task].step;
            !is_same_step || old_arguments.get(index) != Some(&arguments[index])
        }));

        let mut is_updated = changed.len() <= (arguments.len() / PATCHED_SHARE).max(2);
        for &(index, (task, old_task)) in &changed {
            // A library's kernel has launch attributes that a node's parameters do not carry.
            is_updated = is_updated
                && program.tasks[task].has_library_calls_of(&old.tasks[old_task])
                && self.patch(instance, index, self.capture(program, task..task + 1, bindings)?)?;
        }
        if !is_updated {
            let whole = self.capture(program, program.segment.body(), bindings)?;
            is_updated = whole.nodes.iter().map(Vec::len).eq(instance.original.nodes.iter().map(Vec::len))
                && instance.exec.update(&whole.graph)?;
        }
        // After a failure the arguments stay unknown, so that every task counts as changed.
        if is_updated {
            instance.captured.borrow_mut().1 = arguments;
        }
        Ok(is_updated)
    }

    fn patch(&self, instance: &Instance, index: usize, alone: Capture) -> Result<bool> {
        let targets = &instance.original.nodes[index];
        let sources = &alone.nodes[0];
        let copy = |is_done: bool, (&target, &source)| {
            Ok(is_done && instance.exec.copy_kernel(target, &alone.graph, source)?)
        };
        targets.iter().zip(sources).try_fold(!targets.is_empty() && targets.len() == sources.len(), copy)
    }

    /// Captures the tasks on one stream, which is told before each task what to wait for, so that branches need no
    /// events.
    fn capture(
        &self,
        program: &Program,
        tasks: Range<usize>,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<Capture> {
        let mut ends: Vec<(Vec<Node>, Vec<Node>)> = Vec::with_capacity(tasks.len());
        let mut latest_exclusive: Option<usize> = None;
        let graph = Graph::capture(self.stream, || {
            for task in tasks.clone() {
                let after = &program.segment.tasks[task].after;
                let rival = if program.is_exclusive(task) { latest_exclusive.replace(task) } else { None };
                let earlier = after.iter().copied().chain(rival.filter(|rival| !after.contains(rival)));
                let positions = earlier.filter_map(|earlier| earlier.checked_sub(tasks.start));
                let before = Vec::from_iter(positions.flat_map(|earlier| ends[earlier].1.iter().copied()));
                if ends.last().is_some_and(|(_, last)| *last != before) {
                    self.stream.continue_from(&before)?;
                }
                self.launcher.launch(self.stream, program, task, bindings)?;
                ends.push((before, self.stream.last_nodes()?));
            }
            Ok(())
        })?;
        let nodes = tasks.zip(ends).map(|(task, (before, last))| {
            if program.tasks[task].is_one_node() {
                return Ok(last);
            }
            trace_back(&graph, last, &before).map(Option::unwrap_or_default)
        });
        Ok(Capture { nodes: nodes.collect::<Result<_>>()?, graph })
    }

    /// Describes the nodes as they were when the instance was first made.
    pub fn describe(&self, instance: &Instance) -> Result<Vec<(usize, RunningNode)>> {
        let Capture { graph, nodes } = &instance.original;
        let callers = self.launcher.callers_kernels.borrow();
        let unreadable = || {
            Reason::Unsupported.error("this driver cannot report the edges that the library made; upgrade it")
        };
        if nodes.iter().any(Vec::is_empty) {
            return Err(unreadable());
        }
        let numbers: HashMap<Node, u32> = nodes.iter().flatten().copied().zip(0..).collect();
        let tasks = instance.captured.borrow().0.segment.body().zip(nodes);
        let describe = |(task, node): (usize, &Node)| {
            let mut after = Vec::from_iter(
                node.dependencies(graph)?
                    .ok_or_else(unreadable)?
                    .iter()
                    .filter_map(|earlier| numbers.get(earlier).copied()),
            );
            after.sort();
            Ok((
                task,
                RunningNode {
                    after,
                    ..node.describe(graph, instance.original_program.kernels.all().chain(callers.values()))?
                },
            ))
        };
        tasks.flat_map(|(task, nodes)| nodes.iter().map(move |node| (task, node))).map(describe).collect()
    }
}

/// Collects the nodes that one task made, which are thousands for a GEMM of many tiles.
fn trace_back(graph: &Graph, mut path: Vec<Node>, before: &[Node]) -> Result<Option<Vec<Node>>> {
    let mut found = Vec::new();
    let mut seen = HashSet::<Node>::from_iter(before.iter().copied());
    while let Some(&node) = path.last() {
        let Some(dependencies) = node.dependencies(graph)? else { return Ok(None) };
        match dependencies.into_iter().find(|earlier| !seen.contains(earlier)) {
            Some(earlier) => path.push(earlier),
            None => found.extend(path.pop().filter(|&node| seen.insert(node))),
        }
    }
    Ok(Some(found))
}

/// For each task of the body, the addresses and scalars that a capture freezes in.
fn arguments(program: &Program, bindings: &Bindings<DeviceBuffer>) -> Vec<Vec<u64>> {
    let of_task = |task: usize| {
        let step = &program.segment.tasks[task].step;
        let mut arguments =
            Vec::from_iter(step.places().iter().map(|&(place, _)| bindings.buffer(place).address()));
        arguments.extend(step.scalars().iter().map(|&id| bindings.scalars[id].to_bits()));
        arguments.push(program.workspace(task, bindings));
        arguments.extend(bindings.scratch.last().filter(|_| step.can_fail()).map(|status| status.address()));
        arguments
    };
    program.segment.body().map(of_task).collect()
}

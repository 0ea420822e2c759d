//! Carries a graph's ordering edges over to the tasks of its plan.

use foldhash::HashMap;
use telegpu_graph::ops::Op;
use telegpu_graph::{Graph, ValueId};

use super::lower::{Draft, Phase};
use crate::ir::{Segment, Task};

pub struct Edges {
    /// Whether each value's node is at an end of an edge that the plan keeps, so that it stays a step of its own.
    pub is_ordered: Vec<bool>,
    /// A caller's kernel may have effects that nothing declares. Without one, the edges at an `Assign` only say in which
    /// order state is read and written, which the plan follows anyway.
    keeps_all: bool,
}

impl Edges {
    pub fn of(graph: &Graph) -> Self {
        let keeps_all = graph.nodes().iter().any(|node| matches!(node.op, Op::Kernel(_)));
        let mut edges =
            Self { is_ordered: vec![false; graph.inputs().len() + graph.nodes().len()], keeps_all };
        for (later, _) in graph.results() {
            for earlier in edges.predecessors(graph, later) {
                edges.is_ordered[earlier] = true;
                edges.is_ordered[later] = true;
            }
        }
        edges
    }

    fn predecessors(&self, graph: &Graph, value: ValueId) -> Vec<ValueId> {
        let is_kept =
            |value| self.keeps_all || graph.node(value).is_some_and(|node| !matches!(node.op, Op::State(_)));
        let after = graph.node(value).filter(|_| is_kept(value)).map_or(&[][..], |node| &node.after);
        after.iter().copied().filter(|&earlier| is_kept(earlier)).collect()
    }

    /// Makes the drafts the plan's tasks, phase by phase, each with the tasks that an edge makes it follow.
    pub fn arrange(&self, graph: &Graph, mut drafts: Vec<Draft>) -> Segment {
        drafts.sort_by_key(|draft| draft.phase);
        let setup = drafts.partition_point(|draft| draft.phase == Phase::Setup);
        let first_overwrite = drafts.partition_point(|draft| draft.phase < Phase::Overwrite);
        let mut latest_task: HashMap<ValueId, usize> = HashMap::default();
        let mut tasks = Vec::with_capacity(drafts.len());
        for (number, Draft { step, mut origins, isolated_to, phase, .. }) in drafts.into_iter().enumerate() {
            let ordered = isolated_to.filter(|&value| self.is_ordered[value] && phase == Phase::Body);
            // Further tasks follow the one before, since a copy of a long list in each would be quadratic.
            let after = match ordered.map(|value| (value, latest_task.insert(value, number))) {
                _ if number == first_overwrite => Vec::from_iter(setup..number),
                _ if number > first_overwrite => vec![first_overwrite],
                Some((_, Some(previous))) => vec![previous],
                Some((value, None)) => self
                    .predecessors(graph, value)
                    .iter()
                    .filter_map(|earlier| latest_task.get(earlier).copied())
                    .collect(),
                None => Vec::new(),
            };
            origins.sort_unstable();
            origins.dedup();
            origins.shrink_to_fit();
            tasks.push(Task { step, origins, after, lane: 0 });
        }
        Segment { tasks, setup }
    }
}

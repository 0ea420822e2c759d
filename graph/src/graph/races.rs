//! A node that overwrites state must be ordered with every other node that uses it.

use super::{Graph, ValueId};
use crate::limits::MAX_STATE_WRITERS;
use crate::{Quoted, Result, refuse};

impl Graph {
    /// The inputs that are state, in a sorted graph that has no race.
    pub(super) fn check_states(&self) -> Result<Vec<ValueId>> {
        let writers: Vec<_> =
            self.results().filter(|(_, node)| !node.op.written_inputs().is_empty()).collect();
        if writers.len() > MAX_STATE_WRITERS {
            refuse!(
                LimitExceeded,
                "{} nodes write state, and the limit is {MAX_STATE_WRITERS}; merge some of the tensors",
                writers.len()
            );
        }
        let mut states = Vec::new();
        for (writer, node) in writers {
            let mut written = Vec::from_iter(node.written_states());
            written.sort();
            let name = Quoted(&node.name);
            if let Some(&value) = written.last().filter(|&&value| value >= self.inputs.len()) {
                refuse!(
                    InvalidGraph,
                    "node {name} overwrites {}, which is a node; only an input can be state",
                    Quoted(self.name(value))
                );
            }
            let is_ordered = self.ordered_with(writer);
            for (_, other) in self.results().filter(|&(other, _)| !is_ordered[other]) {
                if let Some(state) = other.operands().find(|operand| written.binary_search(operand).is_ok()) {
                    let (state, other) = (Quoted(self.name(state)), Quoted(&other.name));
                    refuse!(
                        DataRace,
                        "node {name} overwrites {state} while node {other} may be using it; put one after the other"
                    );
                }
            }
            states.extend(written);
        }
        states.sort();
        states.dedup();
        Ok(states)
    }

    /// Marks the value itself, all that it waits for, and all that waits for it.
    fn ordered_with(&self, value: ValueId) -> Vec<bool> {
        let mut is_marked = vec![false; self.inputs.len() + self.nodes.len()];
        is_marked[value] = true;
        // Descendants first, while no ancestor is marked that could pass for the start of a path.
        for (later, node) in self.results().skip_while(|&(later, _)| later <= value) {
            is_marked[later] = node.predecessors().any(|earlier| is_marked[earlier]);
        }
        for (earlier, node) in self.results().rev().skip_while(|&(earlier, _)| earlier > value) {
            if is_marked[earlier] {
                node.predecessors().for_each(|predecessor| is_marked[predecessor] = true);
            }
        }
        is_marked
    }
}

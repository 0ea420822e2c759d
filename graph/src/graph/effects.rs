//! Checks what a graph declares about failures and about its inputs' memory.

use super::{Graph, Node};
use crate::ops::{Op, StateOp};
use crate::{Quoted, Result, ValueId, refuse};

impl Graph {
    fn nodes_of(&self, op: StateOp) -> impl Iterator<Item = (ValueId, &Node)> {
        let op = Op::State(op);
        self.results().filter(move |(_, node)| node.op == op)
    }

    /// Lists the nodes that must run as early as they can. To spare its state, a launch makes all checks before it writes.
    pub(super) fn urgent_nodes(&self) -> Vec<ValueId> {
        let Some((sparing, _)) = self.nodes_of(StateOp::Spare).next() else { return Vec::new() };
        let checks = self.results().filter(|(_, node)| node.op.can_fail());
        checks.map(|(value, _)| value).chain([sparing]).collect()
    }

    /// Checks that a sorted graph can spare its state if it asks to, and returns the flag that takes its failures.
    pub(super) fn find_flag(&self) -> Result<Option<ValueId>> {
        let (sparing, flag) = match Vec::from_iter(self.nodes_of(StateOp::Spare))[..] {
            [] => return Ok(None),
            [(value, node)] => (value, node.inputs[0]),
            [_, (_, second), ..] => {
                refuse!(InvalidGraph, "node {} is a second SpareState; keep one", Quoted(&second.name))
            }
        };
        for (value, node) in self.results() {
            let name = Quoted(&node.name);
            let is_writer = !node.op.written_inputs().is_empty();
            if is_writer && matches!(node.op, Op::Kernel(_)) {
                refuse!(
                    InvalidGraph,
                    "SpareState cannot hold back the kernel {name}; write its state with Assign"
                );
            }
            if (is_writer && value < sparing) || (node.op.can_fail() && value > sparing) {
                refuse!(
                    InvalidGraph,
                    "with SpareState, no node that can fail, such as a Gather, may wait for a write of state, and one does at node {name}; \
                     let it read the new value where that is computed"
                );
            }
            if value != sparing && node.written_states().any(|state| Some(state) == flag) {
                refuse!(
                    InvalidGraph,
                    "node {name} overwrites the flag of SpareState; clear that with a new tensor"
                );
            }
        }
        Ok(flag)
    }

    pub(super) fn find_donated(&self) -> Result<Vec<ValueId>> {
        let mut donated = Vec::new();
        for (_, node) in self.nodes_of(StateOp::Donate) {
            for input in node.operands() {
                if input >= self.inputs.len() || self.is_state(input) {
                    refuse!(
                        InvalidGraph,
                        "node {} donates {}, which is a node or state; only another input can be donated",
                        Quoted(&node.name),
                        Quoted(self.name(input))
                    );
                }
                donated.push(input);
            }
        }
        donated.sort_unstable();
        donated.dedup();
        Ok(donated)
    }
}

//! Checks what a graph declares about failures and about its inputs' memory.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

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
                let late = self
                    .results()
                    .find(|&(later, node)| later >= value && later != sparing && node.op.can_fail());
                refuse!(
                    InvalidGraph,
                    "with SpareState, no node that can fail may wait for a write of state, and node {} does; \
                     give it the value that is written, and not the state afterwards",
                    Quoted(self.name(late.map_or(sparing, |(late, _)| late)))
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

    /// Checks that each state is on the device, and that a launch uses a tensor that it overwrites only once. The check
    /// for races goes by names, and would miss two names for one tensor.
    ///
    /// `tensor_of` identifies an input's tensor if that is on the device, and `outputs` those that the launch writes to.
    pub fn check_overwritten<T: Copy + Eq + Hash>(
        &self,
        tensor_of: impl Fn(ValueId) -> Option<T>,
        outputs: impl IntoIterator<Item = T>,
        times: u32,
    ) -> Result<()> {
        if self.states().is_empty() && self.donated().is_empty() {
            return Ok(());
        }
        let mut uses = HashMap::<T, usize>::default();
        for tensor in (0..self.inputs.len()).filter_map(&tensor_of) {
            *uses.entry(tensor).or_default() += 1;
        }
        let outputs = HashSet::<T>::from_iter(outputs);
        for &state in self.states() {
            let name = Quoted(self.name(state));
            let Some(tensor) = tensor_of(state) else {
                refuse!(
                    InvalidRequest,
                    "input {name} is state, which a launch updates in place; upload it first"
                );
            };
            if uses[&tensor] > 1 || outputs.contains(&tensor) {
                refuse!(
                    DataRace,
                    "the tensor of the state {name} is also another input or an output; give each its own"
                );
            }
        }
        for &donated in self.donated() {
            let name = Quoted(self.name(donated));
            if times > 1 {
                refuse!(
                    InvalidRequest,
                    "input {name} is donated, so the launch cannot be repeated; make it state instead"
                );
            }
            if tensor_of(donated).is_some_and(|tensor| uses[&tensor] > 1) {
                refuse!(
                    DataRace,
                    "the tensor that is donated as {name} is also another input; give each its own"
                );
            }
        }
        Ok(())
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

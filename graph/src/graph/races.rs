//! A node that overwrites state must be ordered with every other node that uses it.
//!
//! In a sorted graph, it is enough that each use of a state follows the write before it, and precedes the write after it.

use std::collections::HashSet;

use super::Graph;
use crate::limits::MAX_STATE_WRITERS;
use crate::{Quoted, Result, ValueId, refuse};

/// One sweep over the graph follows this many writers, with a bit for each.
const WRITERS_IN_A_SWEEP: usize = u128::BITS as usize;

/// Two nodes that use a state, and that must be ordered.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Conflict {
    writer: ValueId,
    user: ValueId,
    state: ValueId,
}

impl Graph {
    /// Checks a sorted graph for races, and returns the inputs that are state.
    pub(super) fn check_states(&self) -> Result<Vec<ValueId>> {
        let states = self.find_states()?;
        if states.is_empty() {
            return Ok(states);
        }
        let mut conflicts = self.conflicts();
        conflicts.sort_unstable();
        let by_writer = Vec::from_iter(conflicts.chunk_by(|a, b| a.writer == b.writer));
        match by_writer.chunks(WRITERS_IN_A_SWEEP).find_map(|sweep| self.first_race(sweep)) {
            Some(Conflict { writer, user, state }) => refuse!(
                DataRace,
                "node {} overwrites {} while node {} may be using it; put one after the other",
                Quoted(self.name(writer)),
                Quoted(self.name(state)),
                Quoted(self.name(user))
            ),
            None => Ok(states),
        }
    }

    fn find_states(&self) -> Result<Vec<ValueId>> {
        let writers = Vec::from_iter(self.nodes.iter().filter(|node| !node.op.written_inputs().is_empty()));
        if writers.len() > MAX_STATE_WRITERS {
            refuse!(
                LimitExceeded,
                "{} nodes write state, and the limit is {MAX_STATE_WRITERS}; merge some of the tensors",
                writers.len()
            );
        }
        let mut states = Vec::new();
        for node in writers {
            if let Some(state) = node.written_states().find(|&state| state >= self.inputs.len()) {
                refuse!(
                    InvalidGraph,
                    "node {} overwrites {}, which is a node; only an input can be state, so name that, and order its writers with after",
                    Quoted(&node.name),
                    Quoted(self.name(state))
                );
            }
            states.extend(node.written_states());
        }
        states.sort();
        states.dedup();
        Ok(states)
    }

    /// Pairs each use of a state with the write before it and the write after it.
    fn conflicts(&self) -> Vec<Conflict> {
        let mut conflicts = Vec::new();
        let mut latest_writer = vec![None; self.inputs.len()];
        let mut readers = vec![Vec::new(); self.inputs.len()];
        for (user, node) in self.results() {
            let written = HashSet::<ValueId>::from_iter(node.written_states());
            for state in node.operands().filter(|&operand| operand < self.inputs.len()) {
                let writer = latest_writer[state].filter(|&writer| writer != user);
                conflicts.extend(writer.map(|writer| Conflict { writer, user, state }));
                if written.contains(&state) {
                    conflicts.extend(readers[state].drain(..).map(|reader| Conflict {
                        writer: user,
                        user: reader,
                        state,
                    }));
                    latest_writer[state] = Some(user);
                } else {
                    readers[state].push(user);
                }
            }
        }
        conflicts
    }

    /// Takes the conflicts of some writers, and looks only at the nodes that stand between their ends.
    fn first_race(&self, by_writer: &[&[Conflict]]) -> Option<Conflict> {
        let ends =
            || by_writer.iter().copied().flatten().flat_map(|conflict| [conflict.writer, conflict.user]);
        let first = ends().min()?;
        let values = first..ends().max()? + 1;
        let predecessors = |value| {
            let all = self.node(value).into_iter().flat_map(|node| node.predecessors());
            all.filter_map(|earlier| earlier.checked_sub(first))
        };
        // For each node, these are the writers that it waits for, and those that wait for it.
        let mut earlier = vec![0_u128; values.len()];
        for (bit, conflicts) in by_writer.iter().enumerate() {
            earlier[conflicts[0].writer - first] = 1 << bit;
        }
        let mut later = earlier.clone();
        for value in values.clone() {
            predecessors(value).for_each(|predecessor| earlier[value - first] |= earlier[predecessor]);
        }
        for value in values.rev() {
            predecessors(value).for_each(|predecessor| later[predecessor] |= later[value - first]);
        }
        by_writer.iter().enumerate().find_map(|(bit, conflicts)| {
            let is_unordered = |conflict: &&Conflict| {
                (earlier[conflict.user - first] | later[conflict.user - first]) >> bit & 1 == 0
            };
            conflicts.iter().find(is_unordered).copied()
        })
    }
}

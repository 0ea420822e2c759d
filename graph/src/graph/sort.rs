//! Puts nodes in an order in which they can run.

use super::Graph;
use crate::{Result, ValueId, quoted_list, refuse};

impl Graph {
    /// Renumbers the nodes so that each follows its predecessors. A sorted list keeps its order, unless some nodes are urgent.
    pub(super) fn sort(&mut self) -> Result<()> {
        let first_node = self.inputs.len();
        let renumbered = self.new_numbers()?;
        if renumbered.is_sorted() {
            return Ok(());
        }
        let mut nodes: Vec<_> =
            std::mem::take(&mut self.nodes).into_iter().zip(&renumbered[first_node..]).collect();
        nodes.sort_by_key(|&(_, number)| number);
        self.nodes = nodes.into_iter().map(|(node, _)| node).collect();
        let references =
            self.nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().flatten().chain(&mut node.after));
        for value in references.chain(&mut self.outputs) {
            *value = renumbered[*value];
        }
        Ok(())
    }

    fn new_numbers(&self) -> Result<Vec<ValueId>> {
        let first_node = self.inputs.len();
        let mut numbers: Vec<_> = (0..first_node).map(Some).chain(self.nodes.iter().map(|_| None)).collect();
        let mut is_on_path = vec![false; numbers.len()];
        let mut next = first_node;
        let visit = |value: ValueId| (value, self.nodes[value - first_node].predecessors());
        // The stack is explicit, since a chain may be longer than the call stack is deep.
        let mut path = Vec::new();
        for root in self.urgent_nodes().into_iter().chain(first_node..numbers.len()) {
            if numbers[root].is_none() {
                path.push(visit(root));
            }
            while let Some((value, predecessors)) = path.last_mut() {
                is_on_path[*value] = true;
                match predecessors.find(|&earlier| numbers[earlier].is_none()) {
                    Some(earlier) if is_on_path[earlier] => {
                        let cycle = path
                            .iter()
                            .map(|(value, _)| *value)
                            .skip_while(|&value| value != earlier)
                            .map(|value| self.name(value));
                        refuse!(
                            GraphCycle,
                            "these nodes wait for each other in a cycle: {}; remove one of the links",
                            quoted_list(cycle)
                        );
                    }
                    Some(earlier) => path.push(visit(earlier)),
                    None => {
                        numbers[*value] = Some(next);
                        next += 1;
                        path.pop();
                    }
                }
            }
        }
        Ok(numbers.into_iter().flatten().collect())
    }
}

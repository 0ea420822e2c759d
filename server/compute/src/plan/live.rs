//! Finds the values that some output depends on.

use telegpu_graph::Graph;

pub fn live_values(graph: &Graph) -> Vec<bool> {
    let mut is_live = vec![false; graph.inputs().len() + graph.nodes().len()];
    graph.outputs().iter().for_each(|&output| is_live[output] = true);
    for (value, node) in graph.results().rev() {
        if is_live[value] {
            node.inputs.iter().for_each(|&input| is_live[input] = true);
        }
    }
    is_live
}

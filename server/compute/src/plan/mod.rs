//! A graph made concrete for one set of shapes.

mod layout;
mod live;
mod lower;
mod step;

use telegpu_graph::{Graph, Result, TensorSpec};

pub use step::{Function, GemmStep, MapStep, Operand, Place, ScalarId, Step};

/// Steps that run in order. Every byte of every output is written.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    pub outputs: Vec<TensorSpec>,
    /// The size of each scratch buffer.
    pub scratch_bytes: Vec<u64>,
    /// Alpha and beta of each GEMM in turn. Other values may be bound, if the same ones are zero.
    pub scalars: Vec<f64>,
}

impl Plan {
    /// `aliased` marks the outputs that share their buffer with an input.
    pub fn new(graph: &Graph, inputs: &[TensorSpec], aliased: &[bool]) -> Result<Self> {
        let specs = graph.value_specs(inputs)?;
        let is_live = live::live_values(graph);
        let mut plan = lower::lower(graph, &specs, &is_live, aliased)?;
        layout::reuse_scratch(&mut plan);
        Ok(plan)
    }
}

#[cfg(test)]
mod tests {
    use telegpu_graph::{DType, GraphDef, NodeDef};

    use super::*;

    fn plan(definition: &GraphDef) -> Plan {
        let input = TensorSpec::new(DType::F32, [16]).unwrap();
        Plan::new(&Graph::check(definition).unwrap(), &[input], &[false]).unwrap()
    }

    fn chain(length: usize) -> GraphDef {
        let start = GraphDef::default().input("0", DType::F32, [16]);
        (1..=length)
            .fold(start, |graph, i| graph.node(NodeDef::new(i.to_string(), "Relu", [(i - 1).to_string()])))
    }

    #[test]
    fn a_long_chain_takes_turns_in_two_buffers() {
        let plan = plan(&chain(100_000).output("100000"));
        assert_eq!((plan.steps.len(), plan.scratch_bytes), (100_000, vec![64, 64]));
    }

    #[test]
    fn nodes_that_feed_no_output_are_dropped() {
        assert_eq!(plan(&chain(10).output("3")).steps.len(), 3);
    }
}

//! A graph that has passed its checks.

mod check;
mod shapes;

use serde::{Deserialize, Serialize};

use crate::ops::{Gemm, Op};
use crate::{Dim, InputDef, TensorSpec};

/// A value of a graph: its inputs are numbered first, then its nodes' results.
pub type ValueId = usize;

/// An acyclic list of operations, in which every node stands after the nodes that it reads.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    inputs: Vec<InputDef>,
    nodes: Vec<Node>,
    outputs: Vec<ValueId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<ValueId>,
}

impl Graph {
    /// The graph of one node that a GEMM call stands for.
    pub fn of_gemm(gemm: Gemm, operands: &[TensorSpec]) -> Self {
        let input = |(name, spec): (&str, &TensorSpec)| InputDef {
            name: name.to_owned(),
            dtype: spec.dtype(),
            shape: spec.shape().iter().copied().map(Dim::Fixed).collect(),
        };
        let inputs: Vec<_> = ["a", "b", "c"].into_iter().zip(operands).map(input).collect();
        let node =
            Node { name: "product".to_owned(), op: Op::Gemm(gemm), inputs: (0..inputs.len()).collect() };
        Self { outputs: vec![inputs.len()], nodes: vec![node], inputs }
    }

    pub fn inputs(&self) -> &[InputDef] {
        &self.inputs
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// Each node with the value that it makes.
    pub fn results(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (self.inputs.len() + index, node))
    }

    pub fn name(&self, value: ValueId) -> &str {
        match value.checked_sub(self.inputs.len()) {
            Some(node) => &self.nodes[node].name,
            None => &self.inputs[value].name,
        }
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.outputs.iter().map(|&value| self.name(value))
    }
}

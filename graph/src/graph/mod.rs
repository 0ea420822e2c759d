//! A graph that has passed its checks.

mod check;
mod concrete;
mod effects;
mod fit;
mod fold;
mod longest;
mod races;
mod sort;
mod stages;

use serde::{Deserialize, Serialize};

pub use concrete::{Concrete, FUSED_MARK};
pub use longest::InputKind;
pub use stages::Stage;

use crate::ops::{Gemm, Kernel, Movement, Op, Role};
use crate::{Dim, InputDef, Part, TensorSpec, ValueId};

/// An acyclic list of operations, in which every node stands after those that it reads or must follow.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Graph {
    inputs: Vec<InputDef>,
    nodes: Vec<Node>,
    outputs: Vec<ValueId>,
    /// The inputs that nodes overwrite, in order.
    states: Vec<ValueId>,
    /// The state that takes a failure in place of all the other state.
    flag: Option<ValueId>,
    /// The inputs whose memory a launch may reuse, in order.
    donated: Vec<ValueId>,
    /// For each value, whether its elements decide a shape.
    decides_shape: Vec<bool>,
    /// The values that decide a shape and are computed on the device, in order.
    read_back: Vec<ValueId>,
    /// The stage of each value. It is empty if nothing is read back.
    stages: Vec<u8>,
    /// This is set for a stage, whose inputs come from the earlier ones.
    takes_any_shapes: bool,
    pub no_fuse: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    pub name: String,
    pub op: Op,
    pub part: Part,
    /// An optional input that is left out is `None`.
    pub inputs: Vec<Option<ValueId>>,
    pub after: Vec<ValueId>,
}

impl Node {
    /// Returns the inputs whose elements the node reads or writes when it runs.
    pub fn operands(&self) -> impl Iterator<Item = ValueId> + Clone {
        self.inputs_in_role(Role::Data)
    }

    fn inputs_in_role(&self, role: Role) -> impl Iterator<Item = ValueId> + Clone {
        self.inputs
            .iter()
            .enumerate()
            .filter(move |&(position, _)| self.op.role(position) == role)
            .filter_map(|(_, input)| *input)
    }

    pub fn written_states(&self) -> impl Iterator<Item = ValueId> {
        self.op.written_inputs().iter().filter_map(|&position| self.inputs[position])
    }

    /// Estimates how many steps the node becomes in a plan. A `Concat` copies each of its inputs in a step of its
    /// own.
    pub fn steps(&self) -> usize {
        if let Op::Movement(Movement::Concat { .. }) = self.op { self.inputs.len() } else { 1 }
    }

    fn predecessors(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().chain(&self.after).copied()
    }
}

impl Graph {
    /// Makes the graph of one node that a GEMM call stands for.
    pub fn of_gemm(gemm: Gemm, operands: &[TensorSpec]) -> Self {
        let input = |(name, spec): (&str, &TensorSpec)| InputDef {
            name: name.to_owned(),
            dtype: spec.dtype(),
            shape: spec.shape().iter().copied().map(Dim::Fixed).collect(),
        };
        let inputs: Vec<_> = ["a", "b", "c"].into_iter().zip(operands).map(input).collect();
        let node = Node {
            name: "product".to_owned(),
            op: Op::Gemm(gemm),
            part: Part::ONLY,
            inputs: (0..inputs.len()).map(Some).collect(),
            after: Vec::new(),
        };
        Self {
            outputs: vec![inputs.len()],
            decides_shape: vec![false; inputs.len() + 1],
            nodes: vec![node],
            inputs,
            ..Self::default()
        }
    }

    pub fn inputs(&self) -> &[InputDef] {
        &self.inputs
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// The node that makes a value, unless it is an input.
    pub fn node(&self, value: ValueId) -> Option<&Node> {
        self.nodes.get(value.checked_sub(self.inputs.len())?)
    }

    pub fn outputs(&self) -> &[ValueId] {
        &self.outputs
    }

    /// The inputs that a launch updates in place.
    pub fn states(&self) -> &[ValueId] {
        &self.states
    }

    pub fn is_state(&self, value: ValueId) -> bool {
        self.states.binary_search(&value).is_ok()
    }

    /// The input of the graph's `SpareState` node.
    pub fn flag(&self) -> Option<ValueId> {
        self.flag
    }

    /// The state that holds the error after a failed launch.
    pub fn unspared_states(&self) -> &[ValueId] {
        if self.flag.is_some() { self.flag.as_slice() } else { &self.states }
    }

    /// The inputs that a launch uses up.
    pub fn donated(&self) -> &[ValueId] {
        &self.donated
    }

    /// Whether a launch may change the input's memory, because it is state or is donated.
    pub fn overwrites(&self, input: ValueId) -> bool {
        self.is_state(input) || self.donated.binary_search(&input).is_ok()
    }

    /// Whether the value's elements must be known before a launch. Such an input must be sent inline.
    pub fn decides_shape(&self, value: ValueId) -> bool {
        self.decides_shape[value]
    }

    /// Each node with the value that it makes.
    pub fn results(&self) -> impl DoubleEndedIterator<Item = (ValueId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (self.inputs.len() + index, node))
    }

    /// The caller's own kernels, with their nodes' names.
    pub fn kernels_mut(&mut self) -> impl Iterator<Item = (&str, &mut Kernel)> {
        self.nodes.iter_mut().filter_map(|node| {
            if let Op::Kernel(kernel) = &mut node.op {
                Some((node.name.as_str(), &mut **kernel))
            } else {
                None
            }
        })
    }

    pub fn name(&self, value: ValueId) -> &str {
        self.node(value).map_or_else(|| &self.inputs[value].name, |node| &node.name)
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> + Clone {
        self.outputs.iter().map(|&value| self.name(value))
    }
}

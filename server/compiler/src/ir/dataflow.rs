//! Primitive operations on whole tensors, into which every operation of a graph is decomposed.
//!
//! A node stands for a tensor's values, and not for memory. Whether it ever gets a buffer is up to the passes.

use telegpu_graph::ops::{AttentionShape, Combination, Convolution, Elementwise, KernelLaunch};
use telegpu_graph::{HostTensor, Scalar, TensorSpec, ValueId};

use super::{Affine, Check, Reducer, ScalarId};

/// The position of a node in its dataflow.
pub type Tensor = usize;

/// The nodes stand in an order in which they can run. A node that reads an input sees the writes that stand before it.
#[derive(Default)]
pub struct Dataflow {
    /// The graph's inputs come first.
    pub nodes: Vec<Node>,
    pub scalars: Vec<f64>,
    pub checks: Vec<(String, Check)>,
    /// The views, in their order, that give batch × channels × space of an operand with the channels last.
    pub images: Vec<Tensor>,
    /// Whether a convolution takes a slower way, because the back end has no step for it.
    pub lacks_a_library: bool,
}

pub struct Node {
    pub op: Primitive,
    pub operands: Vec<Tensor>,
    pub spec: TensorSpec,
    /// The graph's node that this is a part of.
    pub origin: ValueId,
    /// Whether it is the same in every launch.
    pub is_constant: bool,
    /// Whether it must be in memory, because work may not be fused across it.
    pub is_boundary: bool,
}

pub enum Primitive {
    Input,
    Literal(Box<HostTensor>),
    /// Every element is this number. For fp8, the number is its bits.
    Constant(Scalar),
    /// Every element is this scalar of the launch.
    Scalar(ScalarId),
    /// Each element is its own position.
    Position,
    /// The operand's elements in their order.
    Reshape,
    /// Each element is the operand's at that position.
    View(Affine),
    Window(Box<Window>),
    Concat {
        axis: usize,
    },
    /// Picks along an axis, which is not empty. An index outside it picks the nearest end.
    Gather {
        axis: usize,
    },
    /// The operands broadcast, and are all held in the same kind of register.
    Map(Elementwise),
    /// Converts the operand as it is held, which for a 16-bit type may be with more digits than that has.
    Convert,
    /// The axes are a set of bits.
    Reduce {
        reducer: Reducer,
        axes: u8,
    },
    Scan {
        axis: usize,
        is_exclusive: bool,
        is_reversed: bool,
    },
    Gemm(Box<Gemm>),
    /// The operands are the input and the weights, which like the result have the channels last.
    Convolution(Box<Convolution>, Box<Epilogue>),
    /// The result is the first operand, in which each row of the third has met the row that the second names.
    Scatter(Combination),
    /// The operands are those of a [`SuppressionStep`](super::SuppressionStep).
    Suppression,
    /// Q, K, V and perhaps a mask or the bounds of packed sequences are given by batch, head, position and width.
    /// Then come those of the other operands of an [`AttentionStep`](super::AttentionStep) that it has, in their order.
    Attention(Box<Attention>),
    Kernel(Box<KernelLaunch>),
    /// Fails the launch where the first operand is true, and reports the second, which broadcasts.
    Fail {
        check: usize,
    },
    /// Overwrites those positions of an input with the operand.
    Write {
        input: usize,
        position: Affine,
    },
    /// Gives the operand to the caller. The buffer of an output that is aliased is also that of an input.
    Output {
        index: usize,
        is_aliased: bool,
    },
}

/// A view that may reach outside its operand.
#[derive(Clone)]
pub struct Window {
    /// For each of the operand's axes, the coordinate at which each element lies.
    pub coordinates: Vec<Affine>,
    /// The value of an element that lies outside.
    pub fill: Scalar,
}

/// The operands are A and B, each shaped as matrices × rows × columns, and then those of the epilogue.
#[derive(Clone)]
pub struct Gemm {
    pub trans_a: bool,
    pub trans_b: bool,
    pub tf32: bool,
    /// Beta is the scalar after alpha.
    pub alpha: ScalarId,
    pub epilogue: Epilogue,
}

/// What a library does to a product before it stores it.
#[derive(Clone, Default)]
pub struct Epilogue {
    /// The positions among the operands of a tensor that is shaped like the result, and of one row.
    pub c: Option<usize>,
    pub bias: Option<usize>,
    pub activation: Option<Elementwise>,
    /// The graph's nodes whose work it has taken over.
    pub absorbed: Vec<ValueId>,
}

pub struct Attention {
    pub shape: AttentionShape,
    /// Whether one more operand follows, which is one f32 that scales the scores further.
    pub has_factor: bool,
    /// The graph's nodes whose work it has taken over.
    pub absorbed: Vec<ValueId>,
}

impl Dataflow {
    /// Counts, for each tensor, how often it is an operand.
    pub fn uses(&self) -> Vec<usize> {
        let mut uses = vec![0; self.nodes.len()];
        self.nodes.iter().flat_map(|node| &node.operands).for_each(|&operand| uses[operand] += 1);
        uses
    }
}

impl Node {
    /// Whether the node must run even if nothing reads it.
    pub fn has_effects(&self) -> bool {
        matches!(
            self.op,
            Primitive::Kernel(_)
                | Primitive::Fail { .. }
                | Primitive::Write { .. }
                | Primitive::Output { .. }
        )
    }

    /// Whether the node only says where its operand's elements are.
    pub fn is_view(&self) -> bool {
        matches!(self.op, Primitive::Reshape | Primitive::View(_))
    }

    /// Lists the inputs that the node overwrites.
    pub fn written_inputs(&self) -> Vec<usize> {
        match &self.op {
            Primitive::Write { input, .. } => vec![*input],
            Primitive::Kernel(launch) => {
                launch.writes.iter().map(|&position| self.operands[position]).collect()
            }
            _ => Vec::new(),
        }
    }
}

//! What an operation comes to once its shapes are known. Most variants belong to one family.

use super::{
    AttentionShape, Cost, Elementwise, Gemm, KernelLaunch, Move, Reduction, Sequence, Sorting, StateChange,
};
use crate::{HostTensor, Scalar, TensorSpec};

/// A primitive says how a node's result comes from its operands, which are the inputs whose elements it reads.
#[derive(Clone, Debug)]
pub enum Primitive {
    Literal(HostTensor),
    Fill(Scalar),
    Sequence(Sequence),
    /// The result is the first operand's bytes, under another shape.
    Alias,
    Move(Move),
    /// The result is an elementwise function of the operands, which broadcast.
    Map(Elementwise),
    Reduction(Reduction),
    Sorting(Sorting),
    Gemm(Gemm),
    Attention(Box<AttentionShape>),
    /// The result is the first operand, and the launch fails unless all of its elements are finite.
    CheckOverflow {
        /// The number of rows that the second operand can exempt from the check, if it applies.
        rows: Option<u64>,
    },
    /// The result is the operand, and the launch fails unless each of its elements is 0 or 1.
    CheckMask,
    State(StateChange),
    Kernel(Box<KernelLaunch>),
}

impl Primitive {
    /// Estimates the work of one run. A caller's kernel may take any time, so it gives `None`.
    pub fn cost(&self, operands: &[&TensorSpec], result: &TensorSpec) -> Option<Cost> {
        let weight = |spec: &TensorSpec| spec.bytes() as f64;
        let moving = |bytes_moved| Cost { bytes_moved, ..Cost::default() };
        Some(match self {
            Primitive::Alias => Cost::default(),
            Primitive::Gemm(gemm) => gemm.cost(operands),
            Primitive::Attention(attention) => attention.cost(result.dtype()),
            Primitive::Reduction(_) => moving(2.0 * weight(operands[0]) + weight(result)),
            Primitive::Sorting(sorting) => sorting.cost(operands[0]),
            Primitive::Map(function) => {
                let passes = if function.is_transcendental() { 2.0 } else { 1.0 };
                moving(passes * (weight(result) + operands.iter().copied().map(weight).sum::<f64>()))
            }
            Primitive::CheckOverflow { .. } | Primitive::CheckMask => moving(weight(result)),
            Primitive::Kernel(_) => return None,
            _ => moving(2.0 * weight(result)),
        })
    }
}

//! What an operation comes to once its shapes are known. Most variants belong to one family.

use super::{
    Activation, Arrangement, AttentionShape, Contraction, Convolution, Cost, Elementwise, Gemm, GridSample,
    KernelLaunch, Move, Normalization, Pool, Quantization, Random, Recurrent, Reduction, Resize, Rotary,
    Scatter, Selection, Sequence, Sorting, StateChange, Strided,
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
    Strided(Strided),
    /// The result is an elementwise function of the operands, which broadcast.
    Map(Elementwise),
    Reduction(Reduction),
    Sorting(Sorting),
    Gemm(Gemm),
    Attention(Box<AttentionShape>),
    Activation(Activation),
    Convolution(Box<Convolution>),
    Pool(Pool),
    Normalization(Normalization),
    Resize(Resize),
    GridSample(GridSample),
    Arrangement(Arrangement),
    Scatter(Scatter),
    Contraction(Box<Contraction>),
    Quantization(Quantization),
    Recurrent(Box<Recurrent>),
    Random(Random),
    Rotary(Rotary),
    Selection(Selection),
    /// The result is the operand at this position, and the other is not computed.
    Choice(usize),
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
        let moving = Cost::moving;
        Some(match self {
            Primitive::Alias | Primitive::Choice(_) => Cost::default(),
            Primitive::Gemm(gemm) => gemm.cost(operands),
            Primitive::Attention(attention) => attention.cost(result.dtype()),
            Primitive::Convolution(convolution) => convolution.cost(),
            Primitive::Pool(pool) => pool.cost(operands[0], result),
            Primitive::Resize(resize) => resize.cost(operands[0], result),
            Primitive::GridSample(sample) => sample.cost(result),
            Primitive::Contraction(contraction) => contraction.cost(result.dtype()),
            Primitive::Quantization(quantization) => quantization.cost(operands, result),
            Primitive::Recurrent(recurrent) => recurrent.cost(result),
            Primitive::Selection(selection) => selection.cost(operands),
            Primitive::Scatter(_) => moving(2.0 * weight(result) + 8.0 * weight(operands[2])),
            Primitive::Reduction(_) | Primitive::Normalization(_) => {
                moving(2.0 * weight(operands[0]) + weight(result))
            }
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

//! What the ways to convolve have in common.

use telegpu_graph::ops::Convolution;
use telegpu_graph::{Result, TensorSpec};

use crate::ir::dataflow::Tensor;
use crate::ops::builder::Builder;
use crate::ops::formula::of;

/// The input is batch × space × channels, and the weights are filters × taps × a group's channels.
#[derive(Clone, Copy)]
pub struct Operands {
    pub input: Tensor,
    pub weights: Tensor,
    pub bias: Option<Tensor>,
}

pub fn result_spec(shape: &Convolution) -> Result<TensorSpec> {
    let [.., result] = shape.extents();
    TensorSpec::new(shape.dtype, result)
}

pub fn with_bias(builder: &mut Builder, result: Tensor, bias: Option<Tensor>) -> Result<Tensor> {
    bias.map_or(Ok(result), |bias| builder.compute(of(result) + bias))
}

/// Adds up the gradients of the weights from pieces of a batch.
pub fn summed(builder: &mut Builder, pieces: &[Tensor]) -> Result<Tensor> {
    pieces[1..].iter().try_fold(pieces[0], |sum, &piece| builder.compute(of(sum) + piece))
}

/// One piece stays as it is, so that it can take in the work that follows.
pub fn joined(builder: &mut Builder, pieces: &[Tensor], axis: usize) -> Result<Tensor> {
    if let [only] = *pieces { Ok(only) } else { builder.concat(pieces, axis) }
}

//! Operations that move elements without changing them.

use telegpu_graph::ops::Elementwise::{GreaterOrEqual, Less, Or};
use telegpu_graph::ops::Move;
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::builder::Builder;
use crate::ir::dataflow::Tensor;
use crate::ir::{Affine, Check};

pub fn decompose(
    builder: &mut Builder,
    name: &str,
    movement: &Move,
    operands: &[Tensor],
    result: &TensorSpec,
) -> Result<Tensor> {
    match movement {
        Move::View { offset, strides } => {
            builder.view(operands[0], result.shape(), Affine::new(*offset as i64, &strides[..]))
        }
        Move::Concat { axis } => builder.concat(operands, *axis),
        Move::Gather { axis } => gather(builder, name, *axis, operands, result),
    }
}

/// The indices are checked apart from the lookup, since that may be fused into work that uses only some of them.
fn gather(
    builder: &mut Builder,
    name: &str,
    axis: usize,
    operands: &[Tensor],
    result: &TensorSpec,
) -> Result<Tensor> {
    let extent = builder.spec(operands[0]).shape()[axis];
    let indices = checked_indices(builder, name, operands[1], extent)?;
    if extent == 0 {
        return builder.fill(Scalar::Int(0), result);
    }
    builder.gather(operands[0], axis, indices)
}

/// Fails the launch if an index lies outside an axis of that extent, and returns the indices in i64.
pub fn checked_indices(builder: &mut Builder, name: &str, indices: Tensor, extent: u64) -> Result<Tensor> {
    let indices = builder.convert(indices, DType::I64)?;
    let lowest = builder.int(-(extent as i64))?;
    let end = builder.int(extent as i64)?;
    let is_below = builder.map(Less, DType::Bool, &[indices, lowest])?;
    let is_above = builder.map(GreaterOrEqual, DType::Bool, &[indices, end])?;
    let is_outside = builder.map(Or, DType::Bool, &[is_below, is_above])?;
    builder.fail_if(name, Check::Index { extent }, is_outside, indices);
    Ok(indices)
}

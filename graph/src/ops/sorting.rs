//! Operations that put the elements of each line in order.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::inputs::axis;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs, Role};
use crate::{DType, Result, TensorSpec, refuse};

/// The results are the values and their positions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum SortingOp {
    TopK { k: Option<Vec<i64>>, axis: i64, takes_largest: bool },
    Sort { axis: i64, is_descending: bool },
}

/// The first `count` elements of each line, in order. Equal elements keep their order, and NaN is the largest.
#[derive(Clone, Copy, Debug)]
pub struct Sorting {
    pub axis: usize,
    pub count: u64,
    pub is_descending: bool,
}

fn parse_top_k(given: &mut Attributes) -> Result<SortingOp> {
    // The results are always sorted, which is one of the orders that ONNX allows without this flag.
    given.flag("sorted")?;
    Ok(SortingOp::TopK {
        k: given.ints("k")?,
        axis: given.int("axis")?.unwrap_or(-1),
        takes_largest: given.flag_or("largest", true)?,
    })
}

fn parse_sort(given: &mut Attributes) -> Result<SortingOp> {
    Ok(SortingOp::Sort { axis: given.int("axis")?.unwrap_or(-1), is_descending: given.flag("descending")? })
}

impl Signature for SortingOp {
    type Work = Sorting;

    const ROWS: &[Row<Self>] = &[("TopK", 1..=2, parse_top_k), ("Sort", 1..=1, parse_sort)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let (SortingOp::TopK { axis: number, takes_largest: is_descending, .. }
        | SortingOp::Sort { axis: number, is_descending }) = self;
        let dtype = common_dtype(&[inputs.spec(0).dtype()], Accepts::Numbers)?;
        let mut shape = inputs.spec(0).shape().to_vec();
        let axis = axis(*number, shape.len())?;
        let extent = shape[axis];
        let wanted = match self {
            SortingOp::TopK { k, .. } => inputs.required_ints(k, 1, "k")?,
            SortingOp::Sort { .. } => vec![extent as i64],
        };
        let [k] = wanted[..] else { refuse!(ShapeMismatch, "k must be one number") };
        let Some(count) = u64::try_from(k).ok().filter(|&count| count <= extent) else {
            refuse!(ShapeMismatch, "k is {k}, and axis {axis} has {extent} elements; ask for 0 to {extent}")
        };
        shape[axis] = count;
        let result = TensorSpec::new(self.dtype(&[dtype], inputs.part.index.into()), shape)?;
        Ok((result, Resolved::Computed(Sorting { axis, count, is_descending: *is_descending })))
    }

    fn dtype(&self, inputs: &[DType], result: usize) -> DType {
        if result == 0 { inputs[0] } else { DType::I64 }
    }

    fn role(&self, position: usize) -> Role {
        if position == 0 { Role::Data } else { Role::Value }
    }

    fn named_results(&self) -> Option<RangeInclusive<usize>> {
        Some(2..=2)
    }
}

impl Sorting {
    /// Estimates the share of one of the two results: a pass over the operand, and a sort of the candidates.
    pub(super) fn cost(&self, operand: &TensorSpec) -> Cost {
        Self::cost_of_lines(operand, operand.shape()[self.axis], self.count)
    }

    pub(super) fn cost_of_lines(operand: &TensorSpec, length: u64, count: u64) -> Cost {
        const BYTES_PER_COMPARISON: f64 = 2.0;
        let length = length.max(1) as f64;
        let candidates = (3.0 * (length * count as f64).sqrt()).clamp(1.0, length);
        let comparisons = operand.elements() as f64 / length * candidates * candidates.log2().powi(2);
        Cost::moving(operand.bytes() as f64 + BYTES_PER_COMPARISON * comparisons)
    }
}

//! The elements of a tensor that an offset and strides pick.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::elementwise::check_broadcasts;
use super::inputs::{check_one_number, extents};
use super::type_rule::{Accepts, check_indices, common_dtype};
use super::{Inputs, Region};
use crate::{Result, TensorSpec, refuse};

/// The strides and the offset count elements, in row-major order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Strides {
    shape: Vec<i64>,
    strides: Vec<i64>,
    offset: i64,
}

#[derive(Clone, Debug)]
pub struct Strided {
    pub region: Region,
    pub is_scatter: bool,
    /// If the last operand is added to the offset, these are the values that keep the region inside its tensor.
    pub shifts: Option<RangeInclusive<i64>>,
}

impl Strides {
    pub(super) fn parse(given: &mut Attributes) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            shape: required(given.ints("shape")?, "shape")?,
            strides: required(given.ints("strides")?, "strides")?,
            offset: given.int("offset")?.unwrap_or(0),
        }))
    }

    pub(super) fn resolve(&self, whole: &TensorSpec) -> Result<Region> {
        let shape = extents(&self.shape)?;
        if self.strides.len() != shape.len() {
            refuse!(ShapeMismatch, "shape and strides must be equally long");
        }
        if whole.reshaped(&shape[..])?.elements() == 0 {
            return Ok(Region { strides: vec![0; shape.len()], shape, offset: 0 });
        }
        let strides =
            shape.iter().zip(&self.strides).map(|(&extent, &stride)| if extent > 1 { stride } else { 0 });
        let region = Region { strides: strides.collect(), shape, offset: self.offset as u64 };
        let (lowest, highest) = span(&region);
        if lowest < 0 || highest >= whole.elements().into() {
            refuse!(
                ShapeMismatch,
                "the view reaches from element {lowest} to {highest}, and the tensor is {whole}; correct its offset or strides"
            );
        }
        Ok(region)
    }

    /// Picks the part of the first input that the second is written to.
    pub(super) fn resolve_target(&self, inputs: &Inputs) -> Result<Region> {
        let [whole, value] = [inputs.spec(0), inputs.spec(1)];
        common_dtype(&[whole.dtype(), value.dtype()], Accepts::Anything)?;
        let region = self.resolve(whole)?;
        check_broadcasts("the part's new value", value.shape(), &region.shape)?;
        let mut inner_reach = 0;
        for axis in region.axes_by_stride().into_iter().rev() {
            let stride = region.strides[axis].unsigned_abs();
            if stride <= inner_reach {
                refuse!(
                    ShapeMismatch,
                    "the view's axes overlap or interleave, so it cannot be written; correct its strides"
                );
            }
            inner_reach += stride * (region.shape[axis] - 1);
        }
        Ok(region)
    }
}

impl Region {
    /// Lists the axes that have several elements, from the longest stride to the shortest.
    pub fn axes_by_stride(&self) -> Vec<usize> {
        let has_several = |&axis: &usize| self.shape[axis] > 1 && !self.shape.contains(&0);
        let mut axes = Vec::from_iter((0..self.shape.len()).filter(has_several));
        axes.sort_by_key(|&axis| Reverse(self.strides[axis].unsigned_abs()));
        axes
    }
}

/// Returns the lowest and the highest position of a region that is not empty.
fn span(region: &Region) -> (i128, i128) {
    let mut lowest = i128::from(region.offset as i64);
    let mut highest = lowest;
    for (&extent, &stride) in region.shape.iter().zip(&region.strides) {
        let reach = i128::from(stride) * i128::from(extent - 1);
        lowest += reach.min(0);
        highest += reach.max(0);
    }
    (lowest, highest)
}

pub(super) fn shifts(shift: &TensorSpec, region: &Region, whole: &TensorSpec) -> Result<RangeInclusive<i64>> {
    check_one_number("the shift", shift)?;
    check_indices(shift.dtype())?;
    if region.shape.contains(&0) {
        return Ok(0..=0);
    }
    let (lowest, highest) = span(region);
    Ok(-lowest as i64..=whole.elements() as i64 - 1 - highest as i64)
}

//! Reads and replaces the elements that an offset and strides pick.

use telegpu_graph::limits::MAX_RANK;
use telegpu_graph::ops::{Combination, Region, Strided};
use telegpu_graph::{DType, Result, dense_strides};

use super::builder::Builder;
use super::formula::of;
use crate::ir::Affine;
use crate::ir::dataflow::Tensor;

/// A region as a range along each axis of some shape of its whole tensor.
struct Block {
    whole: Vec<u64>,
    starts: Vec<u64>,
    extents: Vec<u64>,
    /// Where each of the block's elements lies among the region's.
    in_region: Affine,
}

pub fn decompose(builder: &mut Builder, strided: &Strided, operands: &[Tensor]) -> Result<Tensor> {
    let whole = operands[0];
    let elements = builder.spec(whole).elements();
    if !strided.is_scatter {
        let positions = positions(builder, strided, operands)?;
        let flat = builder.reshape(whole, &[elements])?;
        return builder.gather(flat, 0, positions);
    }
    let value = builder.expand(operands[1], &strided.region.shape)?;
    if let Some(block) = Block::of(&strided.region, elements).filter(|_| strided.shifts.is_none()) {
        return block.surround(builder, whole, value);
    }
    let count = builder.spec(value).elements();
    let positions = positions(builder, strided, operands)?;
    let rows = builder.reshape(positions, &[count])?;
    let base = builder.reshape(whole, &[elements, 1])?;
    let updates = builder.reshape(value, &[count, 1])?;
    Ok(builder.scatter(base, rows, updates, Combination::Replace))
}

fn positions(
    builder: &mut Builder,
    Strided { region, shifts, .. }: &Strided,
    operands: &[Tensor],
) -> Result<Tensor> {
    let all = builder.positions(&[builder.spec(operands[0]).elements()])?;
    let own = builder.view(all, &region.shape, Affine::new(region.offset as i64, &region.strides[..]))?;
    let Some(shifts) = shifts else { return Ok(own) };
    let shift = builder.reshape(operands[operands.len() - 1], &[])?;
    builder.compute(of(own) + of(shift).to(DType::I64).clip(*shifts.start(), *shifts.end()))
}

impl Block {
    fn of(region: &Region, elements: u64) -> Option<Self> {
        let dense = dense_strides(&region.shape);
        let mut first = region.offset;
        let mut in_region = Affine::new(0, []);
        let mut extents = Vec::new();
        let mut strides = Vec::new();
        for axis in region.axes_by_stride() {
            let stride = region.strides[axis];
            let last = region.shape[axis] - 1;
            if stride < 0 {
                first -= stride.unsigned_abs() * last;
                in_region.offset += dense[axis] * last as i64;
            }
            in_region.strides.push(dense[axis] * stride.signum());
            extents.push(region.shape[axis]);
            strides.push(stride.unsigned_abs());
        }
        if strides.last() != Some(&1) {
            in_region.strides.push(0);
            extents.push(1);
            strides.push(1);
        }

        let mut block = Self { whole: Vec::new(), starts: Vec::new(), extents, in_region };
        let mut outer = elements;
        for (&stride, &extent) in strides.iter().zip(&block.extents) {
            let start = first % outer / stride;
            if !outer.is_multiple_of(stride) || start + extent > outer / stride {
                return None;
            }
            block.whole.push(outer / stride);
            block.starts.push(start);
            outer = stride;
        }
        (strides.len() <= MAX_RANK).then_some(block)
    }

    /// Joins the new value with the old elements around it. Unlike a scatter, that fuses with the work that makes the value.
    fn surround(&self, builder: &mut Builder, whole: Tensor, value: Tensor) -> Result<Tensor> {
        let strides = dense_strides(&self.whole);
        let mut result = builder.view(value, &self.extents, self.in_region.clone())?;
        for axis in (0..self.whole.len()).rev() {
            let corner: i64 = (0..axis).map(|outer| self.starts[outer] as i64 * strides[outer]).sum();
            let mut slab = |start: u64, end: u64| {
                let shape = [&self.extents[..axis], &[end - start], &self.whole[axis + 1..]].concat();
                builder.view(whole, &shape, Affine::new(corner + start as i64 * strides[axis], &strides[..]))
            };
            let before = slab(0, self.starts[axis])?;
            let behind = slab(self.starts[axis] + self.extents[axis], self.whole[axis])?;
            result = builder.concat(&[before, result, behind], axis)?;
        }
        Ok(result)
    }
}

//! Turns a line's elements into entries that are totally ordered, so that sorting need not care for ties or NaN.

use telegpu_graph::ops::Elementwise::{Add, And, Div, Equal, Greater, Mul, Neg, Or, Sub, Where};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;
use crate::ops::builder::Builder;
use crate::ops::reduction::mirrored;

/// The entry with the greater key comes first, and among equal keys the one with the greater priority. No key is NaN.
#[derive(Clone, Copy)]
pub struct Entries {
    pub keys: Tensor,
    /// No two of a line are equal, and each gives its element's position away.
    pub priorities: Tensor,
}

#[derive(Clone, Copy)]
pub struct Order {
    length: i64,
    is_descending: bool,
    /// The type of positions and priorities.
    dtype: DType,
}

impl Order {
    pub fn new(length: u64, is_descending: bool) -> Self {
        // Priorities range over three times the length.
        let dtype = if length <= i32::MAX as u64 / 4 { DType::I32 } else { DType::I64 };
        Self { length: length as i64, is_descending, dtype }
    }

    pub fn number(self, builder: &mut Builder, number: i64) -> Result<Tensor> {
        builder.fill(Scalar::Int(number), &TensorSpec::new(self.dtype, [])?)
    }

    /// Makes a matrix each of whose rows counts up from 0.
    pub fn count_up(self, builder: &mut Builder, shape: &[u64]) -> Result<Tensor> {
        let row = builder.positions(&shape[1..])?;
        let row = builder.convert(row, self.dtype)?;
        builder.expand(row, shape)
    }

    /// NaN gets the key of the infinity that it lies beyond, and a priority that puts it on that side.
    pub fn entries(self, builder: &mut Builder, values: Tensor, positions: Tensor) -> Result<Entries> {
        let dtype = builder.dtype(values);
        let keys = if self.is_descending { values } else { mirrored(builder, values)? };
        let priorities = builder.map(Neg, self.dtype, &[positions])?;
        if dtype.is_integer() {
            return Ok(Entries { keys, priorities });
        }
        let side: i64 = if self.is_descending { 1 } else { -1 };
        let is_number = builder.map(Equal, DType::Bool, &[values, values])?;
        let infinity = builder.float(side as f64 * f64::INFINITY, dtype)?;
        let shift = self.number(builder, side * self.length)?;
        let shifted = builder.map(Add, self.dtype, &[priorities, shift])?;
        Ok(Entries {
            keys: builder.map(Where, dtype, &[is_number, keys, infinity])?,
            priorities: builder.map(Where, self.dtype, &[is_number, priorities, shifted])?,
        })
    }

    /// Recovers the positions from priorities.
    pub fn positions(self, builder: &mut Builder, priorities: Tensor) -> Result<Tensor> {
        let length = self.number(builder, self.length)?;
        let shifted = builder.map(Sub, self.dtype, &[length, priorities])?;
        let shifts = builder.map(Div, self.dtype, &[shifted, length])?;
        let shift = builder.map(Mul, self.dtype, &[shifts, length])?;
        builder.map(Sub, self.dtype, &[shifted, shift])
    }
}

impl Entries {
    pub fn shape(self, builder: &Builder) -> [u64; 2] {
        [0, 1].map(|axis| builder.spec(self.keys).shape()[axis])
    }

    pub fn map(self, mut change: impl FnMut(Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(Self { keys: change(self.keys)?, priorities: change(self.priorities)? })
    }

    /// Appends entries that come after all others, until each line has that size.
    pub fn padded(self, builder: &mut Builder, size: u64) -> Result<Self> {
        let [lines, filled] = self.shape(builder);
        self.map(|part| {
            let spec = builder.spec(part).reshaped([lines, size - filled])?;
            let padding = builder.fill(Scalar::lowest(spec.dtype()), &spec)?;
            builder.concat(&[part, padding], 1)
        })
    }

    /// Says where these entries come before the others, with which they broadcast.
    pub fn precede(self, builder: &mut Builder, others: Self) -> Result<Tensor> {
        let is_greater = builder.map(Greater, DType::Bool, &[self.keys, others.keys])?;
        let is_tied = builder.map(Equal, DType::Bool, &[self.keys, others.keys])?;
        let is_prior = builder.map(Greater, DType::Bool, &[self.priorities, others.priorities])?;
        let wins_the_tie = builder.map(And, DType::Bool, &[is_tied, is_prior])?;
        builder.map(Or, DType::Bool, &[is_greater, wins_the_tie])
    }

    /// Returns the priority of the first entry in each whole block of that length.
    pub fn first_of_each_block(self, builder: &mut Builder, block: u64) -> Result<Tensor> {
        let [lines, size] = self.shape(builder);
        let blocks = size / block;
        let Self { keys, priorities } = self.map(|part| {
            let whole = builder.slice(part, 1, 0..blocks * block)?;
            builder.reshape(whole, &[lines, blocks, block])
        })?;
        let dtype = builder.dtype(priorities);
        let greatest = builder.reduce(Reducer::Max, builder.dtype(keys), keys, &[2])?;
        let is_greatest = builder.map(Equal, DType::Bool, &[keys, greatest])?;
        let never = builder.fill(Scalar::lowest(dtype), &TensorSpec::new(dtype, [])?)?;
        let contenders = builder.map(Where, dtype, &[is_greatest, priorities, never])?;
        let first = builder.reduce(Reducer::Max, dtype, contenders, &[2])?;
        builder.reshape(first, &[lines, blocks])
    }
}

//! Reductions, and the operations that are built on one: scans, softmax and normalisations.

use telegpu_graph::ops::Elementwise::{Add, BitwiseNot, Div, Exp, Mul, Neg, Reciprocal, Sqrt, Sub};
use telegpu_graph::ops::{Reduction, ReductionKind};
use telegpu_graph::{DType, Result};

use super::builder::Builder;
use super::doubling;
use crate::ir::Reducer;
use crate::ir::dataflow::{Primitive, Tensor};

pub fn decompose(
    builder: &mut Builder,
    Reduction { kind, axes }: &Reduction,
    operands: &[Tensor],
) -> Result<Tensor> {
    let x = operands[0];
    let dtype = builder.dtype(x);
    match *kind {
        ReductionKind::Sum => builder.reduce(Reducer::Sum, dtype, x, axes),
        ReductionKind::Mean if dtype.is_integer() => {
            let wide = builder.convert(x, DType::I64)?;
            let sum = builder.reduce(Reducer::Sum, DType::I64, wide, axes)?;
            let count = builder.int(line_length(builder, x, axes) as i64)?;
            let mean = builder.map(Div, DType::I64, &[sum, count])?;
            builder.convert(mean, dtype)
        }
        ReductionKind::Mean => mean(builder, dtype, x, axes),
        ReductionKind::Max => {
            let ordered = if dtype == DType::Bool { DType::I8 } else { dtype };
            let numbers = builder.convert(x, ordered)?;
            let largest = builder.reduce(Reducer::Max, ordered, numbers, axes)?;
            builder.convert(largest, dtype)
        }
        ReductionKind::Min => {
            let ordered = if dtype == DType::Bool { DType::I8 } else { dtype };
            let numbers = builder.convert(x, ordered)?;
            let mirror = mirrored(builder, numbers)?;
            let largest = builder.reduce(Reducer::Max, ordered, mirror, axes)?;
            let smallest = mirrored(builder, largest)?;
            builder.convert(smallest, dtype)
        }
        ReductionKind::ArgMin { takes_last } => {
            let rounded = builder.rounded(x);
            let mirror = mirrored(builder, rounded)?;
            builder.reduce(Reducer::ArgMax { takes_last }, DType::I64, mirror, axes)
        }
        ReductionKind::ArgMax { takes_last } => {
            let rounded = builder.rounded(x);
            builder.reduce(Reducer::ArgMax { takes_last }, DType::I64, rounded, axes)
        }
        ReductionKind::CumSum { exclusive, reverse } => {
            let scan = Primitive::Scan { axis: axes[0], is_exclusive: exclusive, is_reversed: reverse };
            Ok(builder.add(scan, &[x], builder.spec(x).clone()))
        }
        ReductionKind::Product => doubling::product(builder, x, axes),
        ReductionKind::CumProd { exclusive, reverse } => {
            doubling::running_product(builder, x, axes[0], exclusive, reverse)
        }
        ReductionKind::LogCumSumExp => doubling::running_log_sum(builder, x, axes[0]),
        ReductionKind::Softmax => softmax(builder, dtype, x, axes),
        ReductionKind::Normalize { centers, epsilon } => normalize(builder, centers, epsilon, operands, axes),
    }
}

/// Maps numbers to others in the opposite order, and back again. An integer's bits are flipped, which cannot overflow.
pub fn mirrored(builder: &mut Builder, x: Tensor) -> Result<Tensor> {
    let dtype = builder.dtype(x);
    builder.map(if dtype.is_float() { Neg } else { BitwiseNot }, dtype, &[x])
}

fn line_length(builder: &Builder, x: Tensor, axes: &[usize]) -> u64 {
    axes.iter().map(|&axis| builder.spec(x).shape()[axis]).product()
}

fn mean(builder: &mut Builder, dtype: DType, x: Tensor, axes: &[usize]) -> Result<Tensor> {
    let sum = builder.reduce(Reducer::Sum, dtype.accumulator(), x, axes)?;
    let count = builder.float(line_length(builder, x, axes) as f64, dtype.accumulator())?;
    builder.map(Div, dtype, &[sum, count])
}

pub fn softmax(builder: &mut Builder, dtype: DType, x: Tensor, axes: &[usize]) -> Result<Tensor> {
    let largest = builder.reduce(Reducer::Max, dtype.accumulator(), x, axes)?;
    let (powers, total) = shifted_exponentials(builder, x, largest, axes)?;
    shares(builder, dtype, powers, total)
}

/// Returns `exp(x - shift)` and its sum, both in the accumulator's type.
pub fn shifted_exponentials(
    builder: &mut Builder,
    x: Tensor,
    shift: Tensor,
    axes: &[usize],
) -> Result<(Tensor, Tensor)> {
    let wide = builder.dtype(x).accumulator();
    let shifted = builder.map(Sub, wide, &[x, shift])?;
    let powers = builder.map(Exp, wide, &[shifted])?;
    Ok((powers, builder.reduce(Reducer::Sum, wide, powers, axes)?))
}

/// Divides by a line's total. For a 16-bit result, one reciprocal for the line is accurate enough.
pub fn shares(builder: &mut Builder, dtype: DType, parts: Tensor, total: Tensor) -> Result<Tensor> {
    if dtype.size() > 2 {
        return builder.map(Div, dtype, &[parts, total]);
    }
    let scale = builder.map(Reciprocal, DType::F32, &[total])?;
    builder.map(Mul, dtype, &[parts, scale])
}

fn normalize(
    builder: &mut Builder,
    centers: bool,
    epsilon: f64,
    operands: &[Tensor],
    axes: &[usize],
) -> Result<Tensor> {
    let dtype = builder.dtype(operands[0]);
    let normal = standardized(builder, operands[0], centers, epsilon, axes)?;
    let Some(&bias) = operands.get(2) else { return builder.map(Mul, dtype, &[normal, operands[1]]) };
    let scaled = builder.map(Mul, dtype.accumulator(), &[normal, operands[1]])?;
    builder.map(Add, dtype, &[scaled, bias])
}

/// Gives each line a mean square of 1, and if it `centers` a mean of 0. The result is in the accumulator's type.
pub fn standardized(
    builder: &mut Builder,
    mut x: Tensor,
    centers: bool,
    epsilon: f64,
    axes: &[usize],
) -> Result<Tensor> {
    let wide = builder.dtype(x).accumulator();
    if centers {
        let center = mean(builder, wide, x, axes)?;
        x = builder.map(Sub, wide, &[x, center])?;
    }
    let squares = builder.map(Mul, wide, &[x, x])?;
    let variance = mean(builder, wide, squares, axes)?;
    let epsilon = builder.float(epsilon, wide)?;
    let padded = builder.map(Add, wide, &[variance, epsilon])?;
    let deviation = builder.map(Sqrt, wide, &[padded])?;
    let factor = builder.map(Reciprocal, wide, &[deviation])?;
    builder.map(Mul, wide, &[x, factor])
}

//! `Resize` and `GridSample`, which pick the taps around each position and sum them with weights.

use telegpu_graph::limits::MAX_RANK;
use telegpu_graph::ops::Elementwise::{Abs, Ceil, Floor, Greater, Less, Max, Round};
use telegpu_graph::ops::{GridSample, Interpolation, Outside, Resize, ResizedAxis, Rounding};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::arrangement::reflected;
use super::builder::Builder;
use super::formula::{Formula, is_within, of};
use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;

/// Up to here, f32 holds every position and every half between two.
const LONGEST_AXIS_IN_F32: u64 = 1 << 22;
const CUBIC_COEFFICIENT_OF_GRIDS: f64 = -0.75;

pub fn resize(builder: &mut Builder, resize: &Resize, input: Tensor) -> Result<Tensor> {
    let dtype = builder.dtype(input);
    let are_rounded = dtype.is_integer() && !matches!(resize.interpolation, Interpolation::Nearest(_));
    let mut x = if are_rounded {
        builder.convert(input, if dtype.size() > 2 { DType::F64 } else { DType::F32 })?
    } else {
        input
    };
    for resized in &resize.axes {
        let shape = builder.shape(x);
        let length = shape[resized.axis];
        let positions = builder.positions(&[resized.extent])?;
        let source = (of(positions).to(DType::F64) + resized.shift) * resized.numerator / resized.denominator
            + resized.offset;
        let source = builder.compute(source)?;
        x = match resize.interpolation {
            Interpolation::Nearest(rounding) => nearest(builder, x, resized, source, rounding)?,
            Interpolation::Linear => filtered(builder, x, resize, resized, source, None)?,
            Interpolation::Cubic { coefficient } => {
                filtered(builder, x, resize, resized, source, Some(coefficient))?
            }
        };
        if let Some(value) = resize.extrapolation {
            let source = builder.along(source, resized.axis, shape.len())?;
            let is_outside = of(source).with(Less, 0.0) | of(source).with(Greater, length as f64 - 1.0);
            x = builder.compute(is_outside.select(value, x))?;
        }
    }
    if are_rounded { builder.compute(of(x).apply(Round).to(dtype)) } else { Ok(x) }
}

fn nearest(
    builder: &mut Builder,
    x: Tensor,
    resized: &ResizedAxis,
    source: Tensor,
    rounding: Rounding,
) -> Result<Tensor> {
    let ResizedAxis { axis, extent, shift, numerator, denominator, offset, .. } = *resized;
    let mut shape = builder.shape(x);
    let length = shape[axis];
    let times = extent / length;
    let repeats_each = match rounding {
        Rounding::Down => offset == 0.0,
        Rounding::HalfDown | Rounding::HalfUp => [shift, offset] == [0.5, -0.5],
        Rounding::Up => false,
    };
    // A view costs nothing, where a lookup needs its operand in memory.
    if repeats_each
        && extent == times * length
        && numerator * times as f64 == denominator
        && shape.len() < MAX_RANK
    {
        shape.insert(axis + 1, 1);
        let apart = builder.reshape(x, &shape)?;
        shape[axis + 1] = times;
        let repeated = builder.expand(apart, &shape)?;
        shape.splice(axis..=axis + 1, [extent]);
        return builder.reshape(repeated, &shape);
    }
    // Scales come in f32, where a third is a little too large. Other runtimes divide in f32, which makes up for that.
    let source = of(source).to(if length <= LONGEST_AXIS_IN_F32 { DType::F32 } else { DType::F64 });
    let index = match rounding {
        Rounding::HalfDown => (source - 0.5).apply(Ceil),
        Rounding::HalfUp => (source + 0.5).apply(Floor),
        Rounding::Down => source.apply(Floor),
        Rounding::Up => source.apply(Ceil),
    };
    let indices = builder.compute(index.to(DType::I64).clip(0_i64, length - 1))?;
    builder.gather(x, axis, indices)
}

/// The taps around some positions, along a further axis.
struct Taps {
    indices: Tensor,
    weights: Tensor,
}

impl Taps {
    /// `source` ends in an axis of extent 1. The filter is linear, unless it has a cubic one's coefficient.
    fn around(builder: &mut Builder, source: Tensor, cubic: Option<f64>, stretch: f64) -> Result<Self> {
        let radius = (stretch * if cubic.is_some() { 2.0 } else { 1.0 }).ceil();
        let numbers = builder.positions(&[2 * radius as u64])?;
        let taps = builder
            .compute(of(source).apply(Floor) + (of(numbers).to(builder.dtype(source)) + (1.0 - radius)))?;
        let distance = builder.compute((of(taps) - source).apply(Abs) * stretch.recip())?;
        let weights = cubic.map_or_else(
            || (-of(distance) + 1.0).with(Max, 0.0),
            |coefficient| cubic_weight(distance, coefficient),
        );
        Ok(Self { indices: builder.convert(taps, DType::I64)?, weights: builder.compute(weights)? })
    }
}

/// This is Keys' piecewise cubic kernel.
fn cubic_weight(distance: Tensor, a: f64) -> Formula {
    let near = (of(distance) * (a + 2.0) - (a + 3.0)) * distance * distance + 1.0;
    let far = (((of(distance) - 5.0) * distance + 8.0) * distance - 4.0) * a;
    of(distance).with(Greater, 2.0).select(0.0, of(distance).with(Less, 1.0).select(near, far))
}

fn filtered(
    builder: &mut Builder,
    x: Tensor,
    resize: &Resize,
    resized: &ResizedAxis,
    source: Tensor,
    cubic: Option<f64>,
) -> Result<Tensor> {
    let axis = resized.axis;
    let mut shape = builder.shape(x);
    let length = std::mem::replace(&mut shape[axis], resized.extent);
    let source = builder.reshape(source, &[resized.extent, 1])?;
    let Taps { indices, mut weights } = Taps::around(builder, source, cubic, resized.stretch)?;
    if resize.excludes_outside {
        weights = builder.compute(is_within(indices, 0, length as i64).select(weights, 0.0))?;
    }
    if resize.excludes_outside || resized.stretch > 1.0 {
        let total = builder.reduce(Reducer::Sum, DType::F64, weights, &[1])?;
        weights = builder.compute(of(weights) / total)?;
    }
    let dtype = builder.dtype(x);
    let weights = builder.convert(weights, dtype.accumulator())?;
    let weights = builder.along(weights, axis, shape.len() + 1)?;
    let indices = builder.compute(of(indices).clip(0_i64, length - 1))?;
    let indices = builder.stored(indices);
    let picked = builder.gather(x, axis, indices)?;
    let terms = builder.compute(of(picked) * weights)?;
    let sums = builder.reduce(Reducer::Sum, dtype, terms, &[axis + 1])?;
    builder.reshape(sums, &shape)
}

/// Each tap picks all channels of a pixel, which lie together.
pub fn grid_sample(
    builder: &mut Builder,
    sample: GridSample,
    operands: &[Tensor],
    result: &TensorSpec,
) -> Result<Tensor> {
    let shape = builder.shape(operands[0]);
    let [batch, channels] = [shape[0], shape[1]];
    let lengths = &shape[2..];
    let points = result.elements() / (batch * channels);
    let grid = builder.reshape(operands[1], &[batch, points, lengths.len() as u64])?;
    let grid = builder.convert(grid, builder.dtype(grid).accumulator())?;

    // The taps are batch × points × one axis for each coordinate × 1, where the channels will be.
    let rank = lengths.len() + 3;
    let mut pixel = of(builder.positions_along(0, batch, rank)?);
    let mut weight = of(builder.float(1.0, result.dtype().accumulator())?);
    let mut is_inside = of(builder.float(1.0, DType::Bool)?);
    for (axis, &length) in lengths.iter().enumerate() {
        // A grid lists its coordinates from the last axis to the first.
        let column = (lengths.len() - 1 - axis) as u64;
        let coordinate = builder.slice(grid, 2, column..column + 1)?;
        let taps = grid_taps(builder, sample, coordinate, length)?;
        let mut taps_shape = [vec![batch, points], vec![1; rank - 2]].concat();
        taps_shape[2 + axis] = sample.taps;
        let indices = builder.reshape(taps.indices, &taps_shape)?;
        let index = match sample.outside {
            Outside::Zeros | Outside::Border => of(indices).clip(0_i64, length - 1),
            Outside::Reflection => reflected(builder, indices, length, !sample.aligns_corners)?,
        };
        pixel = pixel * length + index;
        weight = weight * builder.reshape(taps.weights, &taps_shape)?;
        if sample.outside == Outside::Zeros {
            is_inside = is_inside & is_within(indices, 0, length as i64);
        }
    }
    let pixel = builder.compute(pixel)?;
    let pixel = builder.reshape(pixel, &builder.shape(pixel)[..rank - 1])?;
    let by_pixel = builder.channels_last(operands[0])?;
    let by_pixel = builder.reshape(by_pixel, &[batch * lengths.iter().product::<u64>(), channels])?;
    let picked = builder.gather(by_pixel, 0, pixel)?;
    let terms = builder.compute((is_inside.select(picked, 0.0) * weight).to(result.dtype().accumulator()))?;
    let sums = builder.reduce(Reducer::Sum, result.dtype(), terms, &Vec::from_iter(2..rank - 1))?;
    let sums = builder.reshape(sums, &[&[batch], &result.shape()[2..], &[channels]].concat())?;
    builder.channels_first(sums)
}

/// A coordinate runs from -1 at one edge of the axis to 1 at the other.
fn grid_taps(builder: &mut Builder, sample: GridSample, coordinate: Tensor, length: u64) -> Result<Taps> {
    let source = match sample.aligns_corners {
        true => (of(coordinate) + 1.0) * 0.5 * (length as f64 - 1.0),
        false => ((of(coordinate) + 1.0) * length as f64 - 1.0) * 0.5,
    };
    // Further out, every tap reads the same, and an infinite position would make the weights NaN.
    let source = match sample.outside {
        Outside::Zeros | Outside::Border => source.clip(-3.0, length as f64 + 2.0),
        Outside::Reflection => source,
    };
    let source = builder.compute(source)?;
    if sample.taps > 1 {
        return Taps::around(builder, source, (sample.taps == 4).then_some(CUBIC_COEFFICIENT_OF_GRIDS), 1.0);
    }
    let indices = builder.compute(of(source).apply(Round).to(DType::I64))?;
    Ok(Taps { indices, weights: builder.fill(Scalar::Int(1), &builder.spec(source).clone())? })
}

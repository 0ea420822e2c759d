//! Pools, as reductions over the taps of windows.

use telegpu_graph::ops::Elementwise::{Abs, Equal, Pow, Remainder};
use telegpu_graph::ops::{Pool, PoolKind, Slide};
use telegpu_graph::{DType, Result, Scalar, TensorSpec, dense_strides};

use super::builder::Builder;
use super::formula::{is_within, of};
use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;

const FIRST_SPATIAL_AXIS: usize = 2;

pub fn decompose(
    builder: &mut Builder,
    Pool { kind, slides }: &Pool,
    input: Tensor,
    result: &TensorSpec,
) -> Result<Tensor> {
    let dtype = builder.dtype(input);
    let wide = dtype.accumulator();
    let picks = matches!(kind, PoolKind::Max | PoolKind::PositionOfMax { .. });
    // Rounding keeps the order, so it can change where the first maximum is, but not its value.
    let input = if let PoolKind::PositionOfMax { .. } = kind { builder.rounded(input) } else { input };
    let fill = if picks { Scalar::lowest(dtype) } else { Scalar::Int(0) };
    let windows = builder.windows(input, FIRST_SPATIAL_AXIS, slides, fill)?;
    let shape = builder.shape(windows);
    let taps = Vec::from_iter(FIRST_SPATIAL_AXIS + slides.len()..shape.len());
    let pooled = match *kind {
        PoolKind::Max => builder.reduce(Reducer::Max, dtype, windows, &taps)?,
        PoolKind::PositionOfMax { is_column_major } => {
            positions_of_maxima(builder, windows, slides, &taps, is_column_major)?
        }
        PoolKind::Average { counts_padding } => {
            let mut mean = of(builder.reduce(Reducer::Sum, wide, windows, &taps)?);
            let mut whole_count = 1.0;
            for (spatial, &axis) in taps.iter().enumerate() {
                let counts =
                    slides.get(spatial).map(|slide| counts(builder, slide, counts_padding)).transpose()?;
                match counts.flatten() {
                    Some(counts) => {
                        mean = mean / builder.along(counts, FIRST_SPATIAL_AXIS + spatial, shape.len())?
                    }
                    None => whole_count *= shape[axis] as f64,
                }
            }
            builder.compute((mean / whole_count).to(dtype))?
        }
        PoolKind::Norm { order } => {
            let powers = builder.compute(of(windows).to(wide).apply(Abs).with(Pow, order))?;
            let sum = builder.reduce(Reducer::Sum, wide, powers, &taps)?;
            builder.compute(of(sum).with(Pow, order.recip()).to(dtype))?
        }
    };
    builder.reshape(pooled, result.shape())
}

/// Returns how many taps count at each step, unless they all do.
fn counts(builder: &mut Builder, slide: &Slide, counts_padding: bool) -> Result<Option<Tensor>> {
    let length = slide.length as i64;
    let [start, end] = if counts_padding { [-slide.before, length + slide.after] } else { [0, length] };
    let last_end = ((slide.steps - 1) * slide.stride + slide.reach()) as i64 - slide.before;
    if -slide.before >= start && last_end <= end {
        return Ok(None);
    }
    let taps = builder.taps(slide, [0, 1], 2)?;
    let ones = builder.compute(is_within(taps, start, end).to(DType::F32))?;
    builder.reduce(Reducer::Sum, DType::F32, ones, &[1]).map(Some)
}

/// The padding may equal a window's maximum, so this takes the first tap that does and lies inside the input.
fn positions_of_maxima(
    builder: &mut Builder,
    windows: Tensor,
    slides: &[Slide],
    taps: &[usize],
    is_column_major: bool,
) -> Result<Tensor> {
    let shape = builder.shape(windows);
    let lengths = Vec::from_iter(slides.iter().map(|slide| slide.length));
    let strides = dense_strides(&lengths);
    let plane: u64 = lengths.iter().product();
    let largest = builder.reduce(Reducer::Max, builder.dtype(windows), windows, taps)?;
    let mut is_candidate = of(windows).with(Equal, largest) | !of(windows).with(Equal, windows);
    let mut position = of(builder.int(0)?);
    for (spatial, slide) in slides.iter().enumerate() {
        let tap = builder.taps(slide, [FIRST_SPATIAL_AXIS + spatial, taps[spatial]], shape.len())?;
        is_candidate = is_candidate & is_within(tap, 0, slide.length as i64);
        position = position + of(tap) * strides[spatial];
    }
    let negated = builder.compute(-is_candidate.select(position, plane - 1))?;
    let negated = builder.reduce(Reducer::Max, DType::I64, negated, taps)?;
    let mut position = -of(negated);
    if is_column_major {
        position = of(builder.int(0)?);
        for (spatial, &length) in lengths.iter().enumerate() {
            let coordinate = (-of(negated) / strides[spatial]).with(Remainder, length);
            position = position + coordinate * lengths[..spatial].iter().product::<u64>();
        }
    }
    let planes = builder.positions(&shape[..FIRST_SPATIAL_AXIS])?;
    let planes = builder.along(planes, 0, shape.len())?;
    builder.compute(of(planes) * plane + position)
}

//! Operations that lay elements out in a pattern.

use telegpu_graph::ops::Elementwise::{Equal, GreaterOrEqual, Less, LessOrEqual, Min, Modulo};
use telegpu_graph::ops::{Arrangement, Blocks, PadMode};
use telegpu_graph::{DType, Result, TensorSpec};

use super::builder::Builder;
use super::formula::{Formula, of};
use crate::ir::dataflow::Tensor;

pub fn decompose(
    builder: &mut Builder,
    arrangement: &Arrangement,
    operands: &[Tensor],
    result: &TensorSpec,
) -> Result<Tensor> {
    let x = operands[0];
    let shape = result.shape();
    let rank = shape.len();
    match *arrangement {
        Arrangement::Pad { mode, ref pads, value } => {
            let value = second_or(builder, operands, value, result.dtype())?;
            pads.iter().enumerate().try_fold(x, |x, (axis, &pads)| pad(builder, x, axis, pads, mode, value))
        }
        Arrangement::Tile => (0..rank).rev().try_fold(x, |x, axis| tile(builder, x, axis, shape[axis])),
        Arrangement::Blocks(blocks) => move_blocks(builder, x, blocks, shape),
        Arrangement::Trilu { keeps_upper } => {
            let diagonal = second_or(builder, operands, 0.0, DType::I64)?;
            let row = builder.positions(&[shape[rank - 2], 1])?;
            let column = builder.positions(&[shape[rank - 1]])?;
            let is_kept =
                (of(column) - row).with(if keeps_upper { GreaterOrEqual } else { LessOrEqual }, diagonal);
            builder.compute(is_kept.select(x, 0.0))
        }
        Arrangement::OneHot { axis } => {
            let indices = builder.reshape(x, &[&shape[..axis], &[1], &shape[axis + 1..]].concat())?;
            let indices = builder.convert(indices, DType::I64)?;
            let classes = builder.positions_along(axis, shape[axis], rank)?;
            let off = builder.slice(operands[1], 0, 0..1)?;
            let on = builder.slice(operands[1], 0, 1..2)?;
            builder.compute(from_the_start(indices, shape[axis]).with(Equal, classes).select(on, off))
        }
    }
}

/// Counts a negative index from the end of its axis.
pub fn from_the_start(indices: Tensor, extent: u64) -> Formula {
    of(indices).with(Less, 0_i64).select(of(indices) + extent, indices)
}

/// Mirrors indices at both ends of an axis, until they lie inside it.
pub fn reflected(
    builder: &mut Builder,
    indices: Tensor,
    length: u64,
    repeats_edges: bool,
) -> Result<Formula> {
    let period = if repeats_edges { 2 * length } else { (2 * length - 2).max(1) };
    let phase = builder.compute(of(indices).with(Modulo, period))?;
    Ok(of(phase).with(Min, -of(phase) + (period - u64::from(repeats_edges))))
}

/// Returns the second operand as a scalar, or else that number.
fn second_or(builder: &mut Builder, operands: &[Tensor], number: f64, dtype: DType) -> Result<Tensor> {
    match operands.get(1) {
        Some(&given) => builder.reshape(given, &[]).and_then(|given| builder.convert(given, dtype)),
        None => builder.float(number, dtype),
    }
}

fn pad(
    builder: &mut Builder,
    x: Tensor,
    axis: usize,
    pads: [i64; 2],
    mode: PadMode,
    value: Tensor,
) -> Result<Tensor> {
    let [cut_before, cut_after] = pads.map(|pad| pad.min(0).unsigned_abs());
    let [before, after] = pads.map(|pad| pad.max(0) as u64);
    let kept = builder.slice(x, axis, cut_before..builder.shape(x)[axis] - cut_after)?;
    if before + after == 0 {
        return Ok(kept);
    }
    let mut shape = builder.shape(kept);
    let length = shape[axis];
    let positions = builder.positions(&[before + length + after])?;
    let indices = builder.compute(of(positions) - before)?;
    let indices = match mode {
        PadMode::Reflect => reflected(builder, indices, length, false)?,
        PadMode::Edge => of(indices).clip(0_i64, length - 1),
        PadMode::Wrap => of(indices).with(Modulo, length),
        PadMode::Constant => {
            let mut margin = |extent| {
                shape[axis] = extent;
                builder.expand(value, &shape)
            };
            let parts = [margin(before)?, kept, margin(after)?];
            return builder.concat(&parts, axis);
        }
    };
    let indices = builder.compute(indices)?;
    builder.gather(kept, axis, indices)
}

fn tile(builder: &mut Builder, x: Tensor, axis: usize, extent: u64) -> Result<Tensor> {
    let mut shape = builder.shape(x);
    if shape[axis] == extent {
        return Ok(x);
    }
    let [outer, inner] = [&shape[..axis], &shape[axis..]].map(|extents| extents.iter().product());
    let once = builder.reshape(x, &[outer, 1, inner])?;
    let repeated = builder.expand(once, &[outer, extent / shape[axis], inner])?;
    shape[axis] = extent;
    builder.reshape(repeated, &shape)
}

fn move_blocks(builder: &mut Builder, x: Tensor, blocks: Blocks, result: &[u64]) -> Result<Tensor> {
    let Blocks { size, to_space, is_channel_major } = blocks;
    let deep = if to_space { builder.shape(x) } else { result.to_vec() };
    let [batch, channels, height, width] = [deep[0], deep[1] / (size * size), deep[2], deep[3]];
    let (apart, order) = match (to_space, is_channel_major) {
        (true, false) => ([batch, size, size, channels, height, width], [0, 3, 4, 1, 5, 2]),
        (true, true) => ([batch, channels, size, size, height, width], [0, 1, 4, 2, 5, 3]),
        (false, false) => ([batch, channels, height, size, width, size], [0, 3, 5, 1, 2, 4]),
        (false, true) => ([batch, channels, height, size, width, size], [0, 1, 3, 5, 2, 4]),
    };
    let apart = builder.reshape(x, &apart)?;
    let moved = builder.permute(apart, &order)?;
    builder.reshape(moved, result)
}

//! Attention as one library call, or else as two batched GEMMs around a softmax.

use std::ops::Range;

use telegpu_graph::ops::Elementwise::{Add, Equal, LessOrEqual, Sub, Where};
use telegpu_graph::ops::{AttentionShape, Gemm};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::builder::Builder;
use super::gemm;
use super::reduction::{shares, shifted_exponentials};
use super::repeated_heads::RepeatedHeads;
use crate::ir::Reducer;
use crate::ir::dataflow::{Primitive, Tensor};

/// Swaps between batch × heads × positions × width and batch × positions × heads × width, either way.
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];
/// The queries are taken in pieces whose scores have about this many bytes, so that memory does not grow with the
/// square of the length.
const PIECE_BYTES: u64 = 256 << 20;
const MOST_PIECES: u64 = 128;
/// A plan has at most this many pieces beyond one for each node, so that its size stays a multiple of its graph's.
const MOST_PIECES_IN_A_PLAN: u64 = 8192;

/// Says whether a back end can run that attention as one step.
pub type HasAttention<'a> = &'a dyn Fn(&AttentionShape, DType) -> bool;

pub struct AttentionOptions<'a> {
    has_attention: HasAttention<'a>,
    spare_pieces: u64,
}

impl<'a> AttentionOptions<'a> {
    pub fn new(has_attention: HasAttention<'a>, no_fuse: bool) -> Self {
        let has_attention: HasAttention = if no_fuse { &|_, _| false } else { has_attention };
        Self { has_attention, spare_pieces: MOST_PIECES_IN_A_PLAN }
    }
}

pub fn decompose(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: &[Tensor],
    options: &mut AttentionOptions,
) -> Result<Tensor> {
    let dtype = builder.dtype(operands[0]);
    let [batch, heads, queries, _] = shape.q;
    let [_, _, keys, value_width] = shape.v;
    let result = TensorSpec::new(dtype, [batch, heads, queries, value_width])?;
    if keys == 0 {
        return builder.fill(Scalar::Int(0), &result);
    }
    let mut by_head = Vec::new();
    for (&operand, extents) in operands.iter().zip([shape.q, shape.k, shape.v]) {
        by_head.push(split_heads(builder, operand, extents)?);
    }
    let shape = &without_repeated_heads(builder, shape, &mut by_head)?;
    if let Some(&mask) = operands.get(3) {
        let rank = builder.spec(mask).shape().len();
        by_head.push(builder.reshape(mask, &[vec![1; 4 - rank], builder.shape(mask)].concat())?);
    }
    if (options.has_attention)(shape, dtype) {
        let stored = if shape.has_merged_heads {
            [batch, queries, heads, value_width]
        } else {
            [batch, heads, queries, value_width]
        };
        return Ok(builder.add(
            Primitive::Attention(Box::new(shape.clone())),
            &by_head,
            result.reshaped(stored)?,
        ));
    }

    let score_bytes = TensorSpec::new(dtype.accumulator(), [batch, heads, queries, keys])?.bytes();
    let pieces = score_bytes.div_ceil(PIECE_BYTES).min(MOST_PIECES).min(options.spare_pieces + 1);
    options.spare_pieces -= pieces - 1;
    let piece = queries.div_ceil(pieces);
    for operand in &mut by_head[..2] {
        *operand = widened(builder, *operand)?;
    }
    let mut mixed = Vec::new();
    for first in (0..queries).step_by(piece as usize) {
        mixed.push(attend(builder, shape, &by_head, first..queries.min(first + piece))?);
    }
    let mixed = builder.concat(&mixed, 2)?;
    if shape.has_merged_heads { builder.permute(mixed, &SWAP_HEADS) } else { Ok(mixed) }
}

/// Returns the operand as batch × heads × positions × width, whether or not its heads lie side by side.
fn split_heads(builder: &mut Builder, mut operand: Tensor, extents: [u64; 4]) -> Result<Tensor> {
    if let &[batch, positions, _] = builder.spec(operand).shape() {
        operand = builder.reshape(operand, &[batch, positions, extents[1], extents[3]])?;
        operand = builder.permute(operand, &SWAP_HEADS)?;
    }
    builder.expand(operand, &extents)
}

/// Models that share each key head among several query heads often repeat K and V for that, which would copy them.
fn without_repeated_heads(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: &mut [Tensor],
) -> Result<AttentionShape> {
    let mut shape = shape.clone();
    if let Some(k) = RepeatedHeads::find(builder, operands[1])
        && let Some(v) = RepeatedHeads::find(builder, operands[2])
        && k.group == v.group
    {
        operands[1] = k.once(builder)?;
        operands[2] = v.once(builder)?;
        shape.k[1] /= k.group;
        shape.v[1] /= v.group;
    }
    Ok(shape)
}

/// The scores of 16-bit operands are in f32, which a mask's range and digits need.
fn widened(builder: &mut Builder, operand: Tensor) -> Result<Tensor> {
    if builder.dtype(operand).size() > 2 {
        return Ok(operand);
    }
    // x - (x - x) turns an infinity into NaN. A score of minus infinity would pass for a masked key, and so hide
    // that Q or K had overflowed.
    let x = builder.rounded(operand);
    let zero = builder.map(Sub, DType::F32, &[x, x])?;
    builder.map(Sub, DType::F32, &[x, zero])
}

/// Computes the result for some of the queries.
fn attend(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: &[Tensor],
    queries: Range<u64>,
) -> Result<Tensor> {
    let [batch, heads, _, width] = shape.q;
    let [_, key_heads, all_keys, value_width] = shape.v;
    let count = queries.end - queries.start;
    let keys = if shape.is_causal { all_keys.min(queries.end) } else { all_keys };
    let q = builder.slice(operands[0], 2, queries.clone())?;
    let k = builder.slice(operands[1], 2, 0..keys)?;
    let v = builder.slice(operands[2], 2, 0..keys)?;
    let dtype = builder.dtype(v);
    let wide = dtype.accumulator();
    // The query heads that share a key head are neighbours, so they are just more rows.
    let grouped = |columns| [batch, key_heads, heads / key_heads * count, columns];

    let mut scaled = Gemm::default();
    scaled.alpha = shape.scale;
    scaled.trans_b = true;
    // TF32 holds every 16-bit value exactly, so the tensor cores lose nothing here.
    scaled.tf32 = wide != dtype;
    let q = builder.reshape(q, &grouped(width))?;
    let scores = gemm::decompose(builder, &scaled, &[q, k], false)?;
    let mut scores = builder.reshape(scores, &[batch, heads, count, keys])?;

    let hidden = builder.float(f64::NEG_INFINITY, wide)?;
    if let Some(&mask) = operands.get(3) {
        let mask = builder.expand(mask, &[batch, heads, shape.q[2], all_keys])?;
        let mask = builder.slice(mask, 2, queries.clone())?;
        let mask = builder.slice(mask, 3, 0..keys)?;
        scores = match builder.dtype(mask) {
            DType::Bool => builder.map(Where, wide, &[mask, scores, hidden])?,
            _ => builder.map(Add, wide, &[scores, mask])?,
        };
    }
    if shape.is_causal {
        let query = builder.positions(&[queries.end, 1])?;
        let query = builder.slice(query, 0, queries)?;
        let key = builder.positions(&[keys])?;
        let is_seen = builder.map(LessOrEqual, DType::Bool, &[key, query])?;
        scores = builder.map(Where, wide, &[is_seen, scores, hidden])?;
    }

    let weights = weights(builder, dtype, scores, hidden)?;
    let weights = builder.reshape(weights, &grouped(keys))?;
    let mixed = gemm::decompose(builder, &Gemm::default(), &[weights, v], false)?;
    builder.reshape(mixed, &[batch, heads, count, value_width])
}

/// This is a softmax in which a query that may see no key gives zeros.
fn weights(builder: &mut Builder, dtype: DType, scores: Tensor, hidden: Tensor) -> Result<Tensor> {
    let wide = dtype.accumulator();
    let largest = builder.reduce(Reducer::Max, wide, scores, &[3])?;
    let sees_nothing = builder.map(Equal, DType::Bool, &[largest, hidden])?;
    let one = builder.float(1.0, wide)?;
    let shift = builder.map(Where, wide, &[sees_nothing, one, largest])?;
    let (powers, total) = shifted_exponentials(builder, scores, shift, &[3])?;
    let total = builder.map(Where, wide, &[sees_nothing, one, total])?;
    shares(builder, dtype, powers, total)
}

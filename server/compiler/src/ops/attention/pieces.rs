//! Attention as two batched GEMMs around a softmax, for a piece of the queries at a time.

use std::ops::Range;

use telegpu_graph::ops::Elementwise::{Add, And, Equal, Less, LessOrEqual, Mul, Sub, Where};
use telegpu_graph::ops::{AttentionShape, Gemm};
use telegpu_graph::{DType, Result, TensorSpec};

use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;
use crate::ops::builder::Builder;
use crate::ops::gemm;
use crate::ops::reduction::{shares, shifted_exponentials, softmax};

/// The queries are taken in pieces whose scores have about this many bytes, so that memory does not grow with the
/// square of the length.
pub const PIECE_BYTES: u64 = 256 << 20;
const MOST_PIECES: u64 = 128;

/// Each has four axes, of which the first three are the batch, the heads and the positions.
#[derive(Clone, Copy)]
pub struct Operands {
    pub q: Tensor,
    pub k: Tensor,
    pub v: Tensor,
    pub mask: Option<Tensor>,
    pub factor: Option<Tensor>,
    /// For each query, the first key that it may see, and the one past the last.
    pub spans: Option<[Tensor; 2]>,
}

/// Every piece but the first is taken from `spare_pieces`.
pub fn attend(
    builder: &mut Builder,
    shape: &AttentionShape,
    mut operands: Operands,
    spare_pieces: &mut u64,
) -> Result<Tensor> {
    let [batch, heads, queries, _] = shape.q;
    let wide = builder.dtype(operands.q).accumulator();
    let score_bytes = TensorSpec::new(wide, [batch, heads, queries, shape.k[2]])?.bytes();
    let pieces = score_bytes.div_ceil(PIECE_BYTES).min(MOST_PIECES).min(*spare_pieces + 1);
    *spare_pieces -= pieces - 1;
    let piece = queries.div_ceil(pieces);
    operands.q = widened(builder, operands.q)?;
    operands.k = widened(builder, operands.k)?;
    let mut mixed = Vec::new();
    for first in (0..queries).step_by(piece as usize) {
        mixed.push(attend_to_piece(builder, shape, operands, first..queries.min(first + piece))?);
    }
    builder.concat(&mixed, 2)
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
fn attend_to_piece(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: Operands,
    queries: Range<u64>,
) -> Result<Tensor> {
    let [batch, heads, _, width] = shape.q;
    let [_, key_heads, all_keys, value_width] = shape.v;
    let count = queries.end - queries.start;
    let keys = if shape.is_causal { all_keys.min(queries.end) } else { all_keys };
    let q = builder.slice(operands.q, 2, queries.clone())?;
    let k = builder.slice(operands.k, 2, 0..keys)?;
    let v = builder.slice(operands.v, 2, 0..keys)?;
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
    if let Some(factor) = operands.factor {
        scores = builder.map(Mul, wide, &[scores, factor])?;
    }

    let hidden = builder.float(f64::NEG_INFINITY, wide)?;
    if let Some(mask) = operands.mask {
        let mask = builder.expand(mask, &[batch, heads, shape.q[2], all_keys])?;
        let mask = builder.slice(mask, 2, queries.clone())?;
        let mask = builder.slice(mask, 3, 0..keys)?;
        scores = match builder.dtype(mask) {
            DType::Bool => builder.map(Where, wide, &[mask, scores, hidden])?,
            _ => builder.map(Add, wide, &[scores, mask])?,
        };
    }
    if let Some([starts, ends]) = operands.spans {
        let key = builder.positions(&[keys])?;
        let starts = builder.slice(starts, 2, queries.clone())?;
        let ends = builder.slice(ends, 2, queries.clone())?;
        let has_started = builder.map(LessOrEqual, DType::Bool, &[starts, key])?;
        let goes_on = builder.map(Less, DType::Bool, &[key, ends])?;
        let is_seen = builder.map(And, DType::Bool, &[has_started, goes_on])?;
        scores = builder.map(Where, wide, &[is_seen, scores, hidden])?;
    }
    if shape.is_causal {
        let query = builder.positions(&[queries.end, 1])?;
        let query = builder.slice(query, 0, queries)?;
        let key = builder.positions(&[keys])?;
        let is_seen = builder.map(LessOrEqual, DType::Bool, &[key, query])?;
        scores = builder.map(Where, wide, &[is_seen, scores, hidden])?;
    }

    let weights = if shape.has_plain_softmax {
        softmax(builder, dtype, scores, &[3])?
    } else {
        weights(builder, dtype, scores, hidden)?
    };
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

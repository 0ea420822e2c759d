//! Attention as two batched GEMMs around a softmax, for a piece of the queries at a time.

use std::ops::Range;

use telegpu_graph::ops::Elementwise::{Add, And, Equal, Less, LessOrEqual, Mul, Sub, Where};
use telegpu_graph::ops::{AttentionShape, Gemm};
use telegpu_graph::{DType, Result, TensorSpec};

use super::dropout;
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
    pub draws: Option<Tensor>,
}

/// Every piece but the first is taken from `spare_pieces`.
pub fn attend(
    builder: &mut Builder,
    shape: &AttentionShape,
    mut operands: Operands,
    spare_pieces: &mut u64,
) -> Result<Tensor> {
    let dtype = builder.dtype(operands.q);
    operands.q = widened(builder, operands.q)?;
    operands.k = widened(builder, operands.k)?;
    let mut mixed = Vec::new();
    for queries in cut(shape, dtype, spare_pieces)? {
        let weights = weights(builder, shape, operands, queries.clone(), dtype, dtype.is_half())?;
        let kept = dropout::apply(builder, shape, operands.draws, queries, weights)?;
        let mut extents = builder.shape(kept);
        let v = builder.slice(operands.v, 2, 0..extents[3])?;
        let kept = grouped(builder, shape, kept)?;
        let product = gemm::decompose(builder, &Gemm::default(), &[kept, v], false)?;
        extents[3] = shape.v[3];
        mixed.push(builder.reshape(product, &extents)?);
    }
    builder.concat(&mixed, 2)
}

/// Lists the queries of each piece.
pub fn cut(shape: &AttentionShape, dtype: DType, spare_pieces: &mut u64) -> Result<Vec<Range<u64>>> {
    let [batch, heads, queries, _] = shape.q;
    let score_bytes = TensorSpec::new(dtype.accumulator(), [batch, heads, queries, shape.k[2]])?.bytes();
    let pieces = score_bytes.div_ceil(PIECE_BYTES).min(MOST_PIECES).min(*spare_pieces + 1);
    *spare_pieces -= pieces - 1;
    let piece = queries.div_ceil(pieces);
    Ok((0..queries).step_by(piece as usize).map(|first| first..queries.min(first + piece)).collect())
}

/// The query heads that share a key head are neighbours, so they are just more rows.
pub fn grouped(builder: &mut Builder, shape: &AttentionShape, by_head: Tensor) -> Result<Tensor> {
    let extents = builder.shape(by_head);
    let key_heads = shape.k[1];
    builder.reshape(by_head, &[extents[0], key_heads, extents[1] / key_heads * extents[2], extents[3]])
}

/// The scores of 16-bit operands are in f32, which a mask's range and digits need.
pub fn widened(builder: &mut Builder, operand: Tensor) -> Result<Tensor> {
    if builder.dtype(operand).size() > 2 {
        return Ok(operand);
    }
    // x - (x - x) turns an infinity into NaN. A score of minus infinity would pass for a masked key, and so hide
    // that Q or K had overflowed.
    let x = builder.rounded(operand);
    let zero = builder.map(Sub, DType::F32, &[x, x])?;
    builder.map(Sub, DType::F32, &[x, zero])
}

/// Computes the weights of some of the queries, up to the last key that any of them may see.
///
/// TF32 holds every 16-bit value exactly, so for such operands the tensor cores lose nothing.
pub fn weights(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: Operands,
    queries: Range<u64>,
    dtype: DType,
    tf32: bool,
) -> Result<Tensor> {
    let [batch, heads, ..] = shape.q;
    let all_keys = shape.k[2];
    let count = queries.end - queries.start;
    let keys = if shape.is_causal { all_keys.min(queries.end) } else { all_keys };
    let q = builder.slice(operands.q, 2, queries.clone())?;
    let k = builder.slice(operands.k, 2, 0..keys)?;
    let wide = dtype.accumulator();

    let mut scaled = Gemm::default();
    scaled.alpha = shape.scale;
    scaled.trans_b = true;
    scaled.tf32 = tf32;
    let q = grouped(builder, shape, q)?;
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

    if shape.has_plain_softmax {
        softmax(builder, dtype, scores, &[3])
    } else {
        lenient_softmax(builder, dtype, scores, hidden)
    }
}

/// This is a softmax in which a query that may see no key gives zeros.
fn lenient_softmax(builder: &mut Builder, dtype: DType, scores: Tensor, hidden: Tensor) -> Result<Tensor> {
    let wide = dtype.accumulator();
    let largest = builder.reduce(Reducer::Max, wide, scores, &[3])?;
    let sees_nothing = builder.map(Equal, DType::Bool, &[largest, hidden])?;
    let one = builder.float(1.0, wide)?;
    let shift = builder.map(Where, wide, &[sees_nothing, one, largest])?;
    let (powers, total) = shifted_exponentials(builder, scores, shift, &[3])?;
    let total = builder.map(Where, wide, &[sees_nothing, one, total])?;
    shares(builder, dtype, powers, total)
}

//! The gradients of Q, K and V, as one library call, or else as GEMMs for a piece of the queries at a time.

use std::ops::Range;

use telegpu_graph::ops::{AttentionShape, Gemm};
use telegpu_graph::{Result, TensorSpec};

use super::pieces::{self, Operands};
use super::{AttentionOptions, SWAP_HEADS, dropout, mask_and_draws};
use crate::ir::Reducer;
use crate::ir::dataflow::{Attention, Primitive, Tensor};
use crate::ops::builder::Builder;
use crate::ops::formula::of;
use crate::ops::gemm;

pub fn decompose(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: &[Tensor],
    options: &mut AttentionOptions,
) -> Result<Vec<Tensor>> {
    let [q, k, v, result, gradient] = std::array::from_fn(|position| operands[position]);
    let (mask, draws) = mask_and_draws(builder, shape, &operands[5..])?;
    let dtype = builder.dtype(q);
    if (options.has_attention)(shape, dtype) {
        let operands = [q, k, v].into_iter().chain(mask).chain(draws).chain([result, gradient]);
        return by_library(builder, shape, &Vec::from_iter(operands));
    }

    let cuts = pieces::cut(shape, dtype, &mut options.spare_pieces)?;
    let [q, k, v, gradient] = [q, k, v, gradient].map(|operand| pieces::widened(builder, operand));
    let operands = Operands { q: q?, k: k?, v: v?, mask, factor: None, spans: None, draws };
    let gradient = gradient?;
    let mut of_queries = Vec::new();
    let mut sums: Option<[Tensor; 2]> = None;
    for queries in cuts {
        let [of_q, of_k, of_v] = of_piece(builder, shape, operands, gradient, queries, dtype.is_half())?;
        of_queries.push(of_q);
        sums = Some(match sums {
            None => [of_k, of_v],
            Some([keys, values]) => [builder.compute(of(keys) + of_k)?, builder.compute(of(values) + of_v)?],
        });
    }
    let of_q = builder.concat(&of_queries, 2)?;
    [of_q].into_iter().chain(sums.into_iter().flatten()).map(|wide| builder.convert(wide, dtype)).collect()
}

/// The call gives all three in one tensor, as `AttentionStep::gradients` describes.
fn by_library(builder: &mut Builder, shape: &AttentionShape, operands: &[Tensor]) -> Result<Vec<Tensor>> {
    let counts = [0, 1, 2].map(|position| builder.spec(operands[position]).elements());
    let spec = TensorSpec::new(builder.dtype(operands[0]), [counts.iter().sum::<u64>()])?;
    let attention = Attention { shape: shape.clone(), has_factor: false, absorbed: Vec::new() };
    let all = builder.add(Primitive::Attention(Box::new(attention)), operands, spec);
    let mut start = 0;
    let mut gradients = Vec::new();
    for (count, extents) in counts.into_iter().zip([shape.q, shape.k, shape.v]) {
        let part = builder.slice(all, 0, start..start + count)?;
        let by_position = builder.reshape(part, &SWAP_HEADS.map(|axis| extents[axis]))?;
        gradients.push(builder.permute(by_position, &SWAP_HEADS)?);
        start += count;
    }
    Ok(gradients)
}

/// Gives the gradient of these queries, and what they add to those of K and V.
fn of_piece(
    builder: &mut Builder,
    shape: &AttentionShape,
    operands: Operands,
    gradient: Tensor,
    queries: Range<u64>,
    tf32: bool,
) -> Result<[Tensor; 3]> {
    let wide = builder.dtype(gradient);
    let weights = pieces::weights(builder, shape, operands, queries.clone(), wide, tf32)?;
    let by_head = builder.shape(weights);
    let keys = by_head[3];
    let k = builder.slice(operands.k, 2, 0..keys)?;
    let v = builder.slice(operands.v, 2, 0..keys)?;
    let q = builder.slice(operands.q, 2, queries.clone())?;
    let gradient = builder.slice(gradient, 2, queries.clone())?;
    // A product over the queries also sums over the heads that share a key head.
    let multiply = |builder: &mut Builder, a, b, [trans_a, trans_b]: [bool; 2], alpha| {
        let mut attributes = Gemm::default();
        [attributes.trans_a, attributes.trans_b, attributes.tf32] = [trans_a, trans_b, tf32];
        attributes.alpha = alpha;
        let a = pieces::grouped(builder, shape, a)?;
        let b = if trans_a { pieces::grouped(builder, shape, b)? } else { b };
        gemm::decompose(builder, &attributes, &[a, b], false)
    };

    let kept = dropout::apply(builder, shape, operands.draws, queries.clone(), weights)?;
    let of_v = multiply(builder, kept, gradient, [true, false], 1.0)?;
    let of_kept = multiply(builder, gradient, v, [false, true], 1.0)?;
    let of_kept = builder.reshape(of_kept, &by_head)?;
    let of_weights = dropout::apply(builder, shape, operands.draws, queries, of_kept)?;
    let terms = builder.compute(of(weights) * of_weights)?;
    let mean = builder.reduce(Reducer::Sum, wide, terms, &[3])?;
    let of_scores = builder.compute(of(weights) * (of(of_weights) - mean))?;
    let of_q = multiply(builder, of_scores, k, [false, false], shape.scale)?;
    let of_k = multiply(builder, of_scores, q, [true, false], shape.scale)?;
    let of_q = builder.reshape(of_q, &builder.shape(q))?;
    Ok([of_q, builder.pad(of_k, 2, shape.k[2])?, builder.pad(of_v, 2, shape.k[2])?])
}

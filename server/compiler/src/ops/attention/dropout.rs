//! Chooses the weights that an attention leaves out.
//!
//! Each query and each key of a head draws an odd u32, and a weight stays if the product of its two, which wraps, reaches
//! a threshold. Any two such products are independent. A kernel then needs one multiplication for each weight, whichever
//! way it walks them, and leaves out the same ones as a loop does.

use std::ops::Range;

use telegpu_graph::Result;
use telegpu_graph::ops::AttentionShape;
use telegpu_graph::ops::Elementwise::{BitwiseOr, GreaterOrEqual};

use crate::ir::Draws;
use crate::ir::dataflow::Tensor;
use crate::ops::builder::Builder;
use crate::ops::formula::of;
use crate::ops::random;

/// Gives the tensor that [`Draws`] describes.
pub fn draw(builder: &mut Builder, shape: &AttentionShape, key: Tensor) -> Result<Tensor> {
    let words = random::words(builder, key, &[shape.q[0], shape.q[1], 1, Draws::of(shape).count])?;
    let odd = builder.compute(words.with(BitwiseOr, 1_u64))?;
    Ok(builder.stored(odd))
}

/// `values` has one number for each of these queries, and each of the first keys.
pub fn apply(
    builder: &mut Builder,
    shape: &AttentionShape,
    draws: Option<Tensor>,
    queries: Range<u64>,
    values: Tensor,
) -> Result<Tensor> {
    let Some(draws) = draws else { return Ok(values) };
    let Draws { first_key, threshold, .. } = Draws::of(shape);
    let keys = builder.shape(values)[3];
    let of_queries = builder.slice(draws, 3, queries)?;
    let of_queries = builder.permute(of_queries, &[0, 1, 3, 2])?;
    let of_keys = builder.slice(draws, 3, first_key..first_key + keys)?;
    let stays = (of(of_queries) * of_keys).with(GreaterOrEqual, u64::from(threshold));
    builder.compute(stays.select(of(values) * (1.0 - shape.dropout).recip(), 0.0))
}

//! Attention as one library call, or else as two batched GEMMs around a softmax.

mod dropout;
pub mod gradient;
mod packed;
mod pieces;
mod repeated_heads;
mod spelled_out;

use foldhash::HashMap;
use telegpu_graph::ops::{AttentionShape, Packing};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::builder::Builder;
use crate::ir::dataflow::{Attention, Primitive, Tensor};
use pieces::Operands;
use repeated_heads::RepeatedHeads;
pub use spelled_out::SpelledOut;

/// Swaps between batch × heads × positions × width and batch × positions × heads × width, either way.
const SWAP_HEADS: [usize; 4] = [0, 2, 1, 3];
/// A plan has at most this many pieces beyond one for each node, so that its size stays a multiple of its graph's.
const MOST_PIECES_IN_A_PLAN: u64 = 8192;

/// Says whether a back end can run that attention as one step.
pub type HasAttention<'a> = &'a dyn Fn(&AttentionShape, DType) -> bool;

pub struct AttentionOptions<'a> {
    has_attention: HasAttention<'a>,
    spare_pieces: u64,
    /// The checked bounds of each tensor of lengths, by the longest length and the positions that they were checked for.
    bounds: HashMap<(Tensor, u64, u64), Bounds>,
}

/// Where packed sequences start and end, in i64 for loops and in i32 for a library.
#[derive(Clone, Copy)]
struct Bounds {
    wide: Tensor,
    narrow: Tensor,
}

impl<'a> AttentionOptions<'a> {
    pub fn new(has_attention: HasAttention<'a>, no_fuse: bool) -> Self {
        let has_attention: HasAttention = if no_fuse { &|_, _| false } else { has_attention };
        Self { has_attention, spare_pieces: MOST_PIECES_IN_A_PLAN, bounds: HashMap::default() }
    }

    /// All layers of a model take the same lengths, which are then checked and summed only once. A node that must stay
    /// by itself does that again.
    fn bounds(
        &mut self,
        builder: &mut Builder,
        name: &str,
        packing: Packing,
        positions: u64,
        lengths: Tensor,
    ) -> Result<Bounds> {
        let key = (lengths, packing.max_length, positions);
        let may_share = builder.finds_constants;
        if let Some(&known) = self.bounds.get(&key).filter(|_| may_share) {
            return Ok(known);
        }
        let wide = packed::bounds(builder, name, packing, positions, lengths)?;
        let bounds = Bounds { wide, narrow: builder.convert(wide, DType::I32)? };
        self.bounds.extend(may_share.then_some((key, bounds)));
        Ok(bounds)
    }

    /// Whether this is better than the same work as separate operations. Pieces only save memory, and for 16-bit
    /// operands they would cost time, since their scores are in f32.
    pub fn gains_from_fusing(&self, shape: &AttentionShape, dtype: DType) -> bool {
        let needs_pieces = shape.scores() * dtype.size() as f64 > pieces::PIECE_BYTES as f64;
        (self.has_attention)(shape, dtype) || (needs_pieces && dtype == dtype.accumulator())
    }
}

/// `factor` is one number in the accumulator's type, which scales the scores further. Packed sequences have none.
pub fn decompose(
    builder: &mut Builder,
    name: &str,
    shape: &AttentionShape,
    operands: &[Tensor],
    factor: Option<Tensor>,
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
    let [q, k, v] = [0, 1, 2].map(|position| by_head[position]);
    let bounds = shape.packing.map(|packing| options.bounds(builder, name, packing, queries, operands[3]));
    let bounds = bounds.transpose()?;
    let (mask, draws) =
        if bounds.is_some() { (None, None) } else { mask_and_draws(builder, shape, &operands[3..])? };
    if (options.has_attention)(shape, dtype) {
        let bounds = bounds.map(|bounds| with_four_axes(builder, bounds.narrow)).transpose()?;
        by_head.extend([bounds.or(mask), factor, draws].into_iter().flatten());
        let stored = if shape.has_merged_heads {
            [batch, queries, heads, value_width]
        } else {
            [batch, heads, queries, value_width]
        };
        let attention =
            Attention { shape: shape.clone(), has_factor: factor.is_some(), absorbed: Vec::new() };
        return Ok(builder.add(
            Primitive::Attention(Box::new(attention)),
            &by_head,
            result.reshaped(stored)?,
        ));
    }

    let mixed = match bounds {
        Some(bounds) => packed::attend(builder, shape, [q, k, v], bounds.wide, &mut options.spare_pieces)?,
        None => {
            let operands = Operands { q, k, v, mask, factor, spans: None, draws };
            pieces::attend(builder, shape, operands, &mut options.spare_pieces)?
        }
    };
    if shape.has_merged_heads { builder.permute(mixed, &SWAP_HEADS) } else { Ok(mixed) }
}

/// Takes the optional operands: perhaps a mask, and then a key if there is dropout.
fn mask_and_draws(
    builder: &mut Builder,
    shape: &AttentionShape,
    optional: &[Tensor],
) -> Result<(Option<Tensor>, Option<Tensor>)> {
    let (mask, key) = optional.split_at(optional.len() - usize::from(shape.dropout > 0.0));
    let mask = mask.first().map(|&mask| with_four_axes(builder, mask)).transpose()?;
    let draws = key.first().map(|&key| dropout::draw(builder, shape, key)).transpose()?;
    Ok((mask, draws))
}

fn with_four_axes(builder: &mut Builder, tensor: Tensor) -> Result<Tensor> {
    let shape = builder.shape(tensor);
    builder.reshape(tensor, &[vec![1; 4 - shape.len()], shape].concat())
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

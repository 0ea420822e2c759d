//! Attention within sequences that lie one behind the other, whose lengths are known only on the device.
//!
//! Without a kernel for that, the queries are cut into blocks. Each block attends to a window of the keys that reaches
//! as far as a query can see, so the work grows with the positions and not with their square.

use telegpu_graph::DType::{Bool, I64};
use telegpu_graph::ops::Elementwise::{
    Add, Clip, Equal, Greater, Less, LessOrEqual, Max, Min, Mul, Or, Sub, Where,
};
use telegpu_graph::ops::{AttentionShape, Packing};
use telegpu_graph::{Result, Scalar};

use super::pieces::{self, Operands};
use crate::ir::dataflow::{Primitive, Tensor};
use crate::ir::{Affine, Check, Reducer};
use crate::ops::builder::Builder;

/// Shorter blocks would make very many tiny products.
const SHORTEST_BLOCK: u64 = 32;

/// Checks the lengths, and returns where each sequence starts, where the last one ends, and the number of positions.
/// The bounds rise and stay in range even if the check fails, since the steps after it run anyway.
pub fn bounds(
    builder: &mut Builder,
    name: &str,
    Packing { sequences, max_length, .. }: Packing,
    positions: u64,
    lengths: Tensor,
) -> Result<Tensor> {
    let lengths = builder.convert(lengths, I64)?;
    let zero = builder.int(0)?;
    let most = builder.int(max_length as i64)?;
    let is_negative = builder.map(Less, Bool, &[lengths, zero])?;
    let is_too_long = builder.map(Greater, Bool, &[lengths, most])?;
    let is_wrong = builder.map(Or, Bool, &[is_negative, is_too_long])?;
    builder.fail_if(name, Check::Length { most: max_length }, is_wrong, lengths);

    let lengths = builder.map(Clip, I64, &[lengths, zero, most])?;
    let scan = Primitive::Scan { axis: 0, is_exclusive: false, is_reversed: false };
    let ends = builder.add(scan, &[lengths], builder.spec(lengths).clone());
    let total = builder.slice(ends, 0, sequences - 1..sequences)?;
    let room = builder.int(positions as i64)?;
    let is_overfull = builder.map(Greater, Bool, &[total, room])?;
    builder.fail_if(name, Check::TotalLength { positions }, is_overfull, total);

    let ends = builder.map(Min, I64, &[ends, room])?;
    let first = builder.reshape(zero, &[1])?;
    let last = builder.reshape(room, &[1])?;
    builder.concat(&[first, ends, last], 0)
}

/// How the positions are cut. A window has a block's own keys, and some before and after them.
#[derive(Clone, Copy)]
struct Blocks {
    count: u64,
    length: u64,
    before: u64,
    after: u64,
}

pub fn attend(
    builder: &mut Builder,
    shape: &AttentionShape,
    [q, k, v]: [Tensor; 3],
    bounds: Tensor,
    spare_pieces: &mut u64,
) -> Result<Tensor> {
    let [batch, heads, positions, _] = shape.q;
    let blocks = Blocks::of(shape);
    let [k, v] = with_finite_values(builder, k, v)?;
    let mut spans = blocks.spans(builder, bounds, shape)?;
    for span in &mut spans {
        let repeated = builder.expand(*span, &[batch, blocks.count, blocks.length])?;
        *span = builder.reshape(repeated, &[batch * blocks.count, 1, blocks.length, 1])?;
    }
    let operands = Operands {
        draws: None,
        factor: None,
        q: Blocks { before: 0, after: 0, ..blocks }.windows(builder, q)?,
        k: blocks.windows(builder, k)?,
        v: blocks.windows(builder, v)?,
        mask: None,
        spans: Some(spans),
    };
    let [q, k, v] = [operands.q, operands.k, operands.v].map(|operand| extents(builder, operand));
    let by_block = AttentionShape { q, k, v, is_causal: false, packing: None, ..shape.clone() };
    let mixed = pieces::attend(builder, &by_block, operands, spare_pieces)?;

    let mixed = builder.reshape(mixed, &[batch, blocks.count, heads, blocks.length, v[3]])?;
    let mixed = builder.permute(mixed, &[0, 2, 1, 3, 4])?;
    let mixed = builder.reshape(mixed, &[batch, heads, blocks.count * blocks.length, v[3]])?;
    builder.slice(mixed, 2, 0..positions)
}

fn extents(builder: &Builder, operand: Tensor) -> [u64; 4] {
    [0, 1, 2, 3].map(|axis| builder.spec(operand).shape()[axis])
}

/// A weight of 0 does not hide a value that is infinite or NaN, which would then spoil the neighbouring sequences. So such
/// a value becomes 0 and its key becomes NaN, which only the queries that may see that key notice.
fn with_finite_values(builder: &mut Builder, k: Tensor, v: Tensor) -> Result<[Tensor; 2]> {
    let dtype = builder.dtype(v);
    let v = builder.rounded(v);
    let zero = builder.float(0.0, dtype)?;
    let zero_or_nan = builder.map(Sub, dtype, &[v, v])?;
    let is_finite = builder.map(Equal, Bool, &[zero_or_nan, zero])?;
    let of_rows = builder.reduce(Reducer::Sum, dtype, zero_or_nan, &[3])?;
    Ok([builder.map(Add, dtype, &[k, of_rows])?, builder.map(Where, dtype, &[is_finite, v, zero])?])
}

impl Blocks {
    fn of(shape: &AttentionShape) -> Self {
        let positions = shape.q[2];
        let reach = shape.window().unwrap_or(shape.keys_per_query());
        let length = reach.max(SHORTEST_BLOCK);
        let after = if shape.is_causal { 0 } else { reach };
        if positions <= reach + length + after {
            return Self { count: 1, length: positions, before: 0, after: 0 };
        }
        Self { count: positions.div_ceil(length), length, before: reach, after }
    }

    /// Returns each block's window as an entry of the batch. What lies outside the operand is zero.
    fn windows(self, builder: &mut Builder, operand: Tensor) -> Result<Tensor> {
        let [batch, heads, _, width] = extents(builder, operand);
        let margin = builder.spec(operand).reshaped([batch, heads, self.before, width])?;
        let margin = builder.fill(Scalar::Int(0), &margin)?;
        let shifted = builder.concat(&[margin, operand], 2)?;
        let padded = builder.pad(shifted, 2, self.before + self.count * self.length + self.after)?;

        let dense = Affine::dense(&builder.shape(padded)).strides;
        let overlapping = Affine::new(0, [dense[0], self.length as i64 * dense[2], dense[1], dense[2], 1]);
        let window = self.before + self.length + self.after;
        let windows = builder.view(padded, &[batch, self.count, heads, window, width], overlapping)?;
        builder.reshape(windows, &[batch * self.count, heads, window, width])
    }

    /// Returns, for each query of each block, the first key of its window that it may see, and the one past the last.
    fn spans(self, builder: &mut Builder, bounds: Tensor, shape: &AttentionShape) -> Result<[Tensor; 2]> {
        let sequences = builder.spec(bounds).elements() - 2;
        let query = builder.positions(&[self.count, self.length])?;
        let sequence = sequence_of(builder, bounds, query)?;
        let one = builder.int(1)?;
        let mut start = look_up(builder, bounds, sequence);
        let mut end = if shape.is_causal {
            builder.map(Add, I64, &[query, one])?
        } else {
            let next = builder.map(Add, I64, &[sequence, one])?;
            look_up(builder, bounds, next)
        };
        if let Some(distance) = shape.window() {
            let back = builder.int(distance as i64)?;
            let ahead = builder.int(distance as i64 + 1)?;
            let earliest = builder.map(Sub, I64, &[query, back])?;
            let past_latest = builder.map(Add, I64, &[query, ahead])?;
            start = builder.map(Max, I64, &[start, earliest])?;
            end = builder.map(Min, I64, &[end, past_latest])?;
        }
        let count = builder.int(sequences as i64)?;
        let is_in_a_sequence = builder.map(Less, Bool, &[sequence, count])?;
        let end = builder.map(Where, I64, &[is_in_a_sequence, end, start])?;

        let block = builder.positions(&[self.count, 1])?;
        let length = builder.int(self.length as i64)?;
        let before = builder.int(self.before as i64)?;
        let block_start = builder.map(Mul, I64, &[block, length])?;
        let window_start = builder.map(Sub, I64, &[block_start, before])?;
        let start = builder.map(Sub, I64, &[start, window_start])?;
        let end = builder.map(Sub, I64, &[end, window_start])?;
        Ok([start, end].map(|span| builder.stored(span)))
    }
}

/// Finds the last bound that is not past each position, by a binary search.
fn sequence_of(builder: &mut Builder, bounds: Tensor, positions: Tensor) -> Result<Tensor> {
    let sequences = builder.spec(bounds).elements() - 2;
    let mut found = builder.fill(Scalar::Int(0), &builder.spec(positions).clone())?;
    for bit in (0..=sequences.ilog2()).rev() {
        let step = builder.int(1 << bit)?;
        let candidate = builder.map(Add, I64, &[found, step])?;
        let bound = look_up(builder, bounds, candidate);
        let is_reached = builder.map(LessOrEqual, Bool, &[bound, positions])?;
        found = builder.map(Where, I64, &[is_reached, candidate, found])?;
    }
    Ok(found)
}

/// An index past the end picks the last bound.
fn look_up(builder: &mut Builder, bounds: Tensor, indices: Tensor) -> Tensor {
    builder.add(Primitive::Gather { axis: 0 }, &[bounds, indices], builder.spec(indices).clone())
}

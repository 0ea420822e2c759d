//! Finds the first few elements of each line, in order, with loops alone.
//!
//! A long line is cut into blocks. Its first k elements must lie in the k blocks whose own first elements come first.
//! So one pass over the line, and the same search among the blocks, leave few candidates to sort.

mod entries;
mod sort;

use telegpu_graph::ops::Elementwise::{Add, Div, Mul};
use telegpu_graph::ops::Sorting;
use telegpu_graph::{DType, Result};

use super::builder::Builder;
use crate::ir::dataflow::{Primitive, Tensor};
use entries::{Entries, Order};

/// Blocks are kept so short that this many candidates remain, since counting sorts those in two steps.
const FEW_CANDIDATES: u64 = 256;
/// Shorter blocks would rule out too little to pay for their steps.
const SHORTEST_BLOCK: u64 = 4;
const SHORTEST_CUT_LINE: u64 = 48;

/// Returns the values and their positions.
pub fn decompose(builder: &mut Builder, sorting: &Sorting, x: Tensor) -> Result<Vec<Tensor>> {
    let last = builder.spec(x).shape().len() - 1;
    let mut swap = Vec::from_iter(0..=last);
    swap.swap(sorting.axis, last);
    let turned = builder.permute(x, &swap)?;
    let mut shape = builder.shape(turned);
    let length = shape[last];
    let lines = builder.reshape(turned, &[builder.spec(x).elements() / length, length])?;

    let order = Order::new(length, sorting.is_descending);
    let mut search = Search { builder, lines, order, count: sorting.count };
    let positions = search.first_among(None, 1)?;
    let values = pick(builder, lines, positions)?;
    let positions = builder.convert(positions, DType::I64)?;
    shape[last] = sorting.count;
    let turn_back = |result| {
        let result = builder.reshape(result, &shape)?;
        builder.permute(result, &swap)
    };
    [values, positions].into_iter().map(turn_back).collect()
}

struct Search<'a> {
    builder: &'a mut Builder,
    /// The operand, as lines × length.
    lines: Tensor,
    order: Order,
    count: u64,
}

/// Positions in each line, or `None` for all of them.
type Field = Option<Tensor>;

impl Search<'_> {
    /// Returns the positions of the field's first elements. Each member of the field stands for `span` neighbours in the line.
    fn first_among(&mut self, field: Field, span: u64) -> Result<Tensor> {
        let mut entries = self.entries(field)?;
        let [lines, size] = entries.shape(self.builder);
        if let Some(block) = self.block_length(size) {
            let winners = entries.first_of_each_block(self.builder, block)?;
            let winners = self.order.positions(self.builder, winners)?;
            let chosen = self.first_among(Some(winners), span * block)?;
            let slots = self.slots_of_blocks(chosen, span, block)?;

            // The members after the last whole block are always candidates.
            let all = self.order.count_up(self.builder, &[lines, size])?;
            let rest = self.builder.slice(all, 1, size / block * block..size)?;
            let slots = self.builder.concat(&[slots, rest], 1)?;
            let candidates = field.map_or(Ok(slots), |field| pick(self.builder, field, slots))?;
            entries = self.entries(Some(candidates))?;
        }
        let priorities = sort::first(self.builder, entries, self.count)?;
        self.order.positions(self.builder, priorities)
    }

    fn block_length(&self, size: u64) -> Option<u64> {
        let balanced = (size / self.count).isqrt();
        let limit = Some(FEW_CANDIDATES / self.count).filter(|&limit| limit >= SHORTEST_BLOCK);
        let is_worth_it = balanced >= SHORTEST_BLOCK - 1 && size >= SHORTEST_CUT_LINE;
        is_worth_it.then_some(limit.map_or(balanced, |limit| limit.min(balanced)))
    }

    fn entries(&mut self, field: Field) -> Result<Entries> {
        let (values, positions) = match field {
            Some(positions) => (pick(self.builder, self.lines, positions)?, positions),
            None => {
                let shape = self.builder.shape(self.lines);
                (self.lines, self.order.count_up(self.builder, &shape)?)
            }
        };
        self.order.entries(self.builder, values, positions)
    }

    /// Lists where in the field the members stand of the blocks that hold these positions.
    fn slots_of_blocks(&mut self, positions: Tensor, span: u64, block: u64) -> Result<Tensor> {
        let Self { builder, order, count, .. } = self;
        let dtype = builder.dtype(positions);
        let lines = builder.spec(positions).shape()[0];
        let positions = builder.reshape(positions, &[lines, *count, 1])?;
        let covered = order.number(builder, (span * block) as i64)?;
        let numbers = builder.map(Div, dtype, &[positions, covered])?;
        let length = order.number(builder, block as i64)?;
        let starts = builder.map(Mul, dtype, &[numbers, length])?;
        let offsets = order.count_up(builder, &[1, block])?;
        let slots = builder.map(Add, dtype, &[starts, offsets])?;
        builder.reshape(slots, &[lines, *count * block])
    }
}

/// Picks from each row of a matrix the elements at that row's own positions.
fn pick(builder: &mut Builder, matrix: Tensor, positions: Tensor) -> Result<Tensor> {
    let shape = builder.shape(matrix);
    let rows = builder.positions(&[shape[0], 1])?;
    let pitch = builder.int(shape[1] as i64)?;
    let starts = builder.map(Mul, DType::I64, &[rows, pitch])?;
    let positions = builder.convert(positions, DType::I64)?;
    let indices = builder.map(Add, DType::I64, &[starts, positions])?;
    let flat = builder.reshape(matrix, &[shape[0] * shape[1]])?;
    let spec = builder.spec(matrix).reshaped(builder.shape(indices))?;
    Ok(builder.add(Primitive::Gather { axis: 0 }, &[flat, indices], spec))
}

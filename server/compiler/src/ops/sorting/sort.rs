//! Sorts the entries of each line: by counting if they are few, and else by a bitonic network.

use telegpu_graph::ops::Elementwise::{Equal, Where};
use telegpu_graph::{DType, Result};

use super::entries::Entries;
use crate::ir::dataflow::Tensor;
use crate::ir::{Affine, Reducer};
use crate::ops::builder::Builder;

/// Counting compares all pairs. Up to this size, that takes less time than the network's passes over memory.
const MOST_COUNTED_ENTRIES: u64 = 600;
/// This many comparisons take less time than launching the network's steps.
const CHEAP_COMPARISONS: f64 = (1 << 22) as f64;

/// Returns the priorities of the first `count` entries of each line, in order.
pub fn first(builder: &mut Builder, entries: Entries, count: u64) -> Result<Tensor> {
    let [lines, size] = entries.shape(builder);
    if size <= MOST_COUNTED_ENTRIES || lines as f64 * (size as f64).powi(2) <= CHEAP_COMPARISONS {
        return by_counting(builder, entries, count);
    }
    let size = size.next_power_of_two();
    let mut entries = entries.padded(builder, size)?;
    for level in 0..size.ilog2() {
        for stage in (0..=level).rev() {
            entries = exchange(builder, entries, 1 << stage, stage == level)?;
        }
    }
    let sorted = builder.reshape(entries.priorities, &[lines, size])?;
    builder.slice(sorted, 1, 0..count)
}

/// An entry's rank is the number of those that come before it.
fn by_counting(builder: &mut Builder, entries: Entries, count: u64) -> Result<Tensor> {
    let [lines, size] = entries.shape(builder);
    let entries = entries.map(|part| Ok(builder.stored(part)))?;
    let own = entries.map(|part| builder.reshape(part, &[lines, size, 1]))?;
    let others = entries.map(|part| builder.reshape(part, &[lines, 1, size]))?;
    let is_before = others.precede(builder, own)?;
    let ones = builder.convert(is_before, DType::I32)?;
    let ranks = builder.reduce(Reducer::Sum, DType::I32, ones, &[2])?;
    let ranks = builder.reshape(ranks, &[lines, 1, size])?;

    let wanted = builder.positions(&[count, 1])?;
    let wanted = builder.convert(wanted, DType::I32)?;
    let is_wanted = builder.map(Equal, DType::Bool, &[ranks, wanted])?;
    let dtype = builder.dtype(entries.priorities);
    let zero = builder.float(0.0, dtype)?;
    let only_wanted = builder.map(Where, dtype, &[is_wanted, others.priorities, zero])?;
    let first = builder.reduce(Reducer::Sum, dtype, only_wanted, &[2])?;
    builder.reshape(first, &[lines, count])
}

/// Pairs each entry in a run of `half` with one in the next run, and puts each pair in order. The stage that starts to
/// merge two sorted runs reads the second one backwards.
fn exchange(builder: &mut Builder, entries: Entries, half: u64, is_mirrored: bool) -> Result<Entries> {
    let shape = [builder.spec(entries.keys).elements() / (2 * half), 2, half];
    let run = half as i64;
    let partner = match is_mirrored {
        true => Affine::new(2 * run - 1, [2 * run, -run, -1]),
        false => Affine::new(run, [2 * run, -run, 1]),
    };
    let own = entries.map(|part| {
        let part = builder.stored(part);
        builder.reshape(part, &shape)
    })?;
    let others = own.map(|part| builder.view(part, &shape, partner.clone()))?;
    let is_after = others.precede(builder, own)?;
    let runs = builder.positions(&[2, 1])?;
    let zero = builder.int(0)?;
    let is_in_front = builder.map(Equal, DType::Bool, &[runs, zero])?;
    let swaps = builder.map(Equal, DType::Bool, &[is_after, is_in_front])?;
    let mut choose = |other, own| builder.map(Where, builder.dtype(own), &[swaps, other, own]);
    Ok(Entries {
        keys: choose(others.keys, own.keys)?,
        priorities: choose(others.priorities, own.priorities)?,
    })
}

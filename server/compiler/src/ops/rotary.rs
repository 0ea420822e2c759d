//! `RotaryEmbedding`.

use telegpu_graph::Result;
use telegpu_graph::ops::Rotary;

use super::builder::Builder;
use super::formula::of;
use crate::ir::dataflow::Tensor;

const WIDTH_AXIS: usize = 3;

pub fn decompose(builder: &mut Builder, rotary: Rotary, operands: &[Tensor]) -> Result<Tensor> {
    let (shape, heads_axis) = match (&builder.shape(operands[0])[..], rotary.heads) {
        (&[batch, positions, all], Some(heads)) => (vec![batch, positions, heads, all / heads], 2),
        (shape, _) => (shape.to_vec(), 1),
    };
    let x = builder.reshape(operands[0], &shape)?;
    // A further axis holds the two elements of each pair.
    let pair_axis = WIDTH_AXIS + usize::from(rotary.is_interleaved);
    let mut cache_shape = builder.shape(operands[1]);
    let pairs = cache_shape[2];
    cache_shape.insert(heads_axis, 1);
    cache_shape.insert(pair_axis, 1);
    let cosines = builder.reshape(operands[1], &cache_shape)?;
    let sines = builder.reshape(operands[2], &cache_shape)?;

    let turning = builder.slice(x, WIDTH_AXIS, 0..2 * pairs)?;
    let turning_shape = builder.shape(turning);
    let mut by_pair = [&shape[..WIDTH_AXIS], &[pairs]].concat();
    by_pair.insert(pair_axis, 2);
    let by_pair = builder.reshape(turning, &by_pair)?;
    let first = builder.slice(by_pair, pair_axis, 0..1)?;
    let second = builder.slice(by_pair, pair_axis, 1..2)?;
    let turned_first = builder.compute(of(first) * cosines - of(second) * sines)?;
    let turned_second = builder.compute(of(first) * sines + of(second) * cosines)?;
    let turned = builder.concat(&[turned_first, turned_second], pair_axis)?;
    let turned = builder.reshape(turned, &turning_shape)?;
    let rest = builder.slice(x, WIDTH_AXIS, 2 * pairs..shape[WIDTH_AXIS])?;
    builder.concat(&[turned, rest], WIDTH_AXIS)
}

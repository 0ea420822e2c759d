//! Normalisations of an input that is batch × channels × any further axes.

use telegpu_graph::ops::Elementwise::{Pow, Sqrt};
use telegpu_graph::ops::{Normalization, Slide};
use telegpu_graph::{Result, Scalar};

use super::builder::Builder;
use super::formula::of;
use super::reduction::standardized;
use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;

pub fn decompose(builder: &mut Builder, normalization: Normalization, operands: &[Tensor]) -> Result<Tensor> {
    let x = operands[0];
    let shape = builder.shape(x);
    let dtype = builder.dtype(x);
    let wide = dtype.accumulator();
    let channels = shape[1];
    let formula = match normalization {
        Normalization::Batch { epsilon } => {
            let [scale, bias, mean, variance] = parameters(builder, operands, channels, shape.len())?;
            let factor = of(scale) / (of(variance).to(wide) + epsilon).apply(Sqrt);
            (of(x).to(wide) - mean) * factor + bias
        }
        Normalization::Group { epsilon, groups } => {
            let groups = groups.unwrap_or(channels);
            let grouped =
                builder.reshape(x, &[&[shape[0], groups, channels / groups], &shape[2..]].concat())?;
            let normal = standardized(builder, grouped, true, epsilon, &Vec::from_iter(2..=shape.len()))?;
            let [scale, bias] = parameters(builder, operands, groups, shape.len() + 1)?;
            of(normal) * scale + bias
        }
        Normalization::LocalResponse { alpha, beta, bias, size } => {
            let slide = Slide { taps: size, before: (size as i64 - 1) / 2, ..Slide::pointwise(channels) };
            let neighbours = builder.windows(x, 1, &[slide], Scalar::Int(0))?;
            let squares = builder.compute(of(neighbours).to(wide) * neighbours)?;
            let sums = builder.reduce(Reducer::Sum, wide, squares, &[2])?;
            let sums = builder.reshape(sums, &shape)?;
            of(x) / (of(sums) * (alpha / size as f64) + bias).with(Pow, beta)
        }
    };
    let result = builder.compute(formula.to(dtype))?;
    builder.reshape(result, &shape)
}

/// Shapes the operands after the first as groups × a group's channels, from the second axis of a tensor of that rank on.
fn parameters<const N: usize>(
    builder: &mut Builder,
    operands: &[Tensor],
    groups: u64,
    rank: usize,
) -> Result<[Tensor; N]> {
    let mut shaped = [0; N];
    for (shaped, &parameter) in shaped.iter_mut().zip(&operands[1..]) {
        let by_group = builder.reshape(parameter, &[groups, builder.spec(parameter).elements() / groups])?;
        *shaped = builder.along(by_group, 1, rank)?;
    }
    Ok(shaped)
}

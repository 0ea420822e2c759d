//! Turns a scatter's indices into the rows of a matrix, which is the one form that back ends take.

use telegpu_graph::ops::Elementwise::Modulo;
use telegpu_graph::ops::{Combination, Scatter};
use telegpu_graph::{DType, Result, Scalar, dense_strides};

use super::arrangement::from_the_start;
use super::builder::Builder;
use super::formula::of;
use super::movement::checked_indices;
use crate::ir::dataflow::Tensor;

pub fn decompose(
    builder: &mut Builder,
    name: &str,
    Scatter { axis, combination }: Scatter,
    operands: &[Tensor],
) -> Result<Tensor> {
    let [data, indices, updates] = [operands[0], operands[1], operands[2]];
    let shape = builder.shape(data);
    let indices_shape = builder.shape(indices);
    let last = indices_shape.len() - 1;
    let depth = if axis.is_some() { shape.len() } else { indices_shape[last] as usize };
    let mut row = of(builder.int(0)?);
    for (own, stride) in dense_strides(&shape[..depth]).into_iter().enumerate() {
        let given = match axis {
            Some(axis) => (axis == own).then_some(indices),
            None => Some(builder.slice(indices, last, own as u64..own as u64 + 1)?),
        };
        let coordinate = match given {
            Some(given) => from_the_start(checked_indices(builder, name, given, shape[own])?, shape[own]),
            None => of(builder.positions_along(own, indices_shape[own], depth)?),
        };
        row = row + coordinate * stride;
    }
    let width = shape[depth..].iter().product();
    let count = builder.spec(updates).elements() / width;
    let rows = builder.compute(row)?;
    let rows = builder.reshape(rows, &[builder.spec(rows).elements()])?;
    let rows = builder.expand(rows, &[count])?;

    let dtype = builder.dtype(data);
    let wide = combining_type(dtype, combination);
    let mut as_rows = |tensor| {
        let tensor = builder.convert(tensor, wide)?;
        builder.reshape(tensor, &[builder.spec(tensor).elements() / width, width])
    };
    let [base, updates] = [as_rows(data)?, as_rows(updates)?];
    let result = match combination {
        Combination::Mean => mean(builder, base, rows, updates)?,
        _ => builder.scatter(base, rows, updates, combination),
    };
    let result = builder.convert(result, dtype)?;
    builder.reshape(result, &shape)
}

/// Atomic operations take words of at least 32 bits, which also keeps sums accurate.
fn combining_type(dtype: DType, combination: Combination) -> DType {
    match (combination, dtype) {
        (Combination::Replace, _) | (_, DType::F64 | DType::I64 | DType::U64) => dtype,
        _ if dtype.is_float() => DType::F32,
        (Combination::Mean, _) | (_, DType::U32) => DType::I64,
        _ => DType::I32,
    }
}

/// What was there counts as one of the terms, and a mean of integers is rounded down.
fn mean(builder: &mut Builder, base: Tensor, rows: Tensor, updates: Tensor) -> Result<Tensor> {
    let sums = builder.scatter(base, rows, updates, Combination::Add);
    let mut ones =
        |tensor| builder.fill(Scalar::Int(1), &builder.spec(rows).reshaped([builder.shape(tensor)[0], 1])?);
    let [own, further] = [ones(base)?, ones(updates)?];
    let counts = builder.scatter(own, rows, further, Combination::Add);
    let dtype = builder.dtype(sums);
    let counts = builder.convert(counts, dtype)?;
    builder.compute(if dtype.is_float() {
        of(sums) / counts
    } else {
        (of(sums) - of(sums).with(Modulo, counts)) / counts
    })
}

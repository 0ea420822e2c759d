//! Operations on integers that stand for `(integer - zero point) · scale`.

use telegpu_graph::ops::Elementwise::{BitwiseXor, Round};
use telegpu_graph::ops::{Gemm, Granularity, Quantization};
use telegpu_graph::{DType, Result};

use super::builder::Builder;
use super::formula::of;
use super::gemm;
use crate::ir::Reducer;
use crate::ir::dataflow::Tensor;

/// A u8 less this is an i8.
const U8_MIDDLE: i64 = 128;

pub fn decompose(
    builder: &mut Builder,
    quantization: Quantization,
    operands: &[Tensor],
    dtype: DType,
) -> Result<Tensor> {
    let (granularity, is_quantizing) = match quantization {
        Quantization::Quantize(granularity) => (granularity, true),
        Quantization::Dequantize(granularity) => (granularity, false),
        Quantization::MatMulInteger { has_zero_points } => {
            return integer_product(builder, operands, has_zero_points);
        }
    };
    let x = operands[0];
    let scale = spread(builder, operands[1], granularity, x)?;
    let zero = match operands.get(2) {
        Some(&zero) => spread(builder, zero, granularity, x)?,
        None => builder.float(0.0, DType::I8)?,
    };
    let wide = builder.dtype(scale).accumulator();
    let formula = if is_quantizing {
        let steps = of(builder.rounded(x)).to(wide) / scale;
        (if dtype.is_fp8() { steps } else { steps.apply(Round) }) + of(zero).to(wide)
    } else {
        (of(x).to(wide) - of(zero).to(wide)) * scale
    };
    builder.compute(formula.to(dtype))
}

/// Shapes a scale or a zero point so that it broadcasts to the values.
fn spread(
    builder: &mut Builder,
    parameter: Tensor,
    granularity: Granularity,
    values: Tensor,
) -> Result<Tensor> {
    let shape = builder.shape(values);
    match granularity {
        Granularity::Axis(axis) if builder.spec(parameter).elements() > 1 => {
            builder.along(parameter, axis, shape.len())
        }
        Granularity::Blocks { axis, size } if builder.spec(parameter).elements() > 1 => {
            let positions = builder.positions(&[shape[axis]])?;
            let blocks = builder.compute(of(positions) / size)?;
            builder.gather(parameter, axis, blocks)
        }
        _ => builder.reshape(parameter, &[]),
    }
}

/// Libraries multiply only i8, with no zero points. `(A - a)·(B - b)` is `A·B - a·ΣB - b·ΣA + k·a·b`.
fn integer_product(builder: &mut Builder, operands: &[Tensor], has_zero_points: [bool; 2]) -> Result<Tensor> {
    let mut given = operands[2..].iter().copied();
    let [a_zero, b_zero] = has_zero_points.map(|has| has.then(|| given.next()).flatten());
    let a_zero = a_zero.map(|zero| match builder.shape(zero)[..] {
        [rows] => builder.reshape(zero, &[rows, 1]),
        _ => Ok(zero),
    });
    let (a, a_zero) = signed(builder, operands[0], a_zero.transpose()?)?;
    let (b, b_zero) = signed(builder, operands[1], b_zero)?;
    let a_axis = builder.shape(a).len() - 1;
    let b_axis = builder.shape(b).len() - 2;
    let terms = builder.shape(a)[a_axis];
    let product = gemm::decompose(builder, &Gemm::default(), &[a, b], true)?;
    if terms == 0 {
        return Ok(product);
    }
    let mut sums = |operand, axis| {
        let wide = builder.convert(operand, DType::I32)?;
        builder.reduce(Reducer::Sum, DType::I32, wide, &[axis])
    };
    let mut result = of(product);
    if let Some(a_zero) = a_zero {
        result = result - of(sums(b, b_axis)?) * a_zero;
    }
    if let Some(b_zero) = b_zero {
        let row_sums = of(sums(a, a_axis)?);
        result = result
            - if let Some(a_zero) = a_zero { row_sums - of(a_zero) * terms } else { row_sums } * b_zero;
    }
    builder.compute(result)
}

/// Returns the operand in i8, with its zero point in i32 unless that is known to be 0.
fn signed(builder: &mut Builder, operand: Tensor, zero: Option<Tensor>) -> Result<(Tensor, Option<Tensor>)> {
    let zero = zero.map(|zero| builder.convert(zero, DType::I32)).transpose()?;
    if builder.dtype(operand) == DType::I8 {
        return Ok((operand, zero));
    }
    let zero = zero.map_or_else(|| builder.float(0.0, DType::I32), Ok)?;
    let shifted = builder.compute(of(operand).with(BitwiseXor, U8_MIDDLE).to(DType::I8))?;
    Ok((shifted, Some(builder.compute(of(zero) - U8_MIDDLE)?)))
}

//! Operations that treat each element alone.

use telegpu_graph::ops::Elementwise::{self, *};
use telegpu_graph::ops::Sequence;
use telegpu_graph::{DType, Result, TensorSpec, f16};

use super::builder::Builder;
use crate::ir::Check;
use crate::ir::dataflow::{Primitive, Tensor};

pub fn apply(
    builder: &mut Builder,
    function: Elementwise,
    operands: &[Tensor],
    dtype: DType,
) -> Result<Tensor> {
    match function {
        Cast => {
            let operand = builder.rounded(operands[0]);
            builder.convert(operand, dtype)
        }
        Pow => power(builder, operands[0], operands[1]),
        _ if function.jumps() => {
            let rounded = Vec::from_iter(operands.iter().map(|&operand| builder.rounded(operand)));
            builder.map(function, dtype, &rounded)
        }
        _ => builder.map(function, dtype, operands),
    }
}

/// The exponent may have another type than the base.
fn power(builder: &mut Builder, base: Tensor, exponent: Tensor) -> Result<Tensor> {
    let dtype = builder.dtype(base);
    let is_one_number = builder.spec(exponent).elements() == 1;
    match builder.flow.nodes[exponent].op {
        Primitive::Constant(number) if is_one_number && number.to::<f64>() == 2.0 => {
            builder.map(Mul, dtype, &[base, base])
        }
        _ if dtype.is_integer() => {
            let operands = [builder.convert(base, DType::I64)?, builder.convert(exponent, DType::I64)?];
            let power = builder.map(Pow, DType::I64, &operands)?;
            builder.convert(power, dtype)
        }
        // The rounding of a cube, by two products, is lost in that of a 16-bit result.
        Primitive::Constant(number) if is_one_number && number.to::<f64>() == 3.0 && dtype.size() == 2 => {
            let square = builder.map(Mul, DType::F32, &[base, base])?;
            builder.map(Mul, dtype, &[square, base])
        }
        _ => {
            let exponent = builder.rounded(exponent);
            let exponent = builder.convert(exponent, dtype.accumulator())?;
            builder.map(Pow, dtype, &[base, exponent])
        }
    }
}

pub fn sequence(
    builder: &mut Builder,
    Sequence { start, step }: Sequence,
    spec: &TensorSpec,
) -> Result<Tensor> {
    // f32 cannot count past 2²⁴.
    let wide = if spec.dtype().is_integer() { DType::I64 } else { DType::F64 };
    let number = TensorSpec::new(wide, [])?;
    let start = builder.fill(start, &number)?;
    let step = builder.fill(step, &number)?;
    let counts = builder.positions(spec.shape())?;
    let counts = builder.convert(counts, wide)?;
    let distances = builder.map(Mul, wide, &[counts, step])?;
    let values = builder.map(Add, wide, &[distances, start])?;
    builder.convert(values, spec.dtype())
}

/// The result is the operand itself, so the steps that read it need not wait for the check.
pub fn check_overflow(
    builder: &mut Builder,
    name: &str,
    rows: Option<u64>,
    operands: &[Tensor],
) -> Result<Tensor> {
    let values = builder.rounded(operands[0]);
    let sizes = builder.map(Abs, DType::F16, &[values])?;
    let largest = builder.float(f16::MAX.into(), DType::F16)?;
    let is_finite = builder.map(LessOrEqual, DType::Bool, &[sizes, largest])?;
    let mut has_overflowed = builder.map(Not, DType::Bool, &[is_finite])?;
    if let Some(rows) = rows {
        // A tensor that has the rows as an axis keeps its shape, and so whatever layout it has.
        let mut shape = builder.shape(values);
        if shape.first() != Some(&rows) {
            shape = vec![rows, builder.spec(values).elements() / rows];
        }
        let by_row = builder.reshape(has_overflowed, &shape)?;
        let exemptions = builder.reshape(operands[1], &[vec![rows], vec![1; shape.len() - 1]].concat())?;
        let is_checked = builder.map(Equal, DType::Bool, &[exemptions, exemptions])?;
        // A caller's NaN never turns into an infinity, so it excuses none.
        let sizes = builder.reshape(sizes, &builder.shape(by_row))?;
        let is_infinite = builder.map(Greater, DType::Bool, &[sizes, largest])?;
        let counts = builder.map(Or, DType::Bool, &[is_checked, is_infinite])?;
        has_overflowed = builder.map(And, DType::Bool, &[by_row, counts])?;
    }
    let no_detail = builder.int(0)?;
    builder.fail_if(name, Check::Overflow, has_overflowed, no_detail);
    Ok(operands[0])
}

pub fn check_mask(builder: &mut Builder, name: &str, mask: Tensor) -> Result<Tensor> {
    let zero = builder.float(0.0, DType::F32)?;
    let one = builder.float(1.0, DType::F32)?;
    let is_zero = builder.map(Equal, DType::Bool, &[mask, zero])?;
    let is_one = builder.map(Equal, DType::Bool, &[mask, one])?;
    let is_valid = builder.map(Or, DType::Bool, &[is_zero, is_one])?;
    let is_wrong = builder.map(Not, DType::Bool, &[is_valid])?;
    let no_detail = builder.int(0)?;
    builder.fail_if(name, Check::Mask, is_wrong, no_detail);
    Ok(mask)
}

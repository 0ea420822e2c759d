//! Operations on integers that stand for `(integer - zero point) · scale`.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::elementwise::check_broadcasts;
use super::inputs::axis;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Gemm, Inputs};
use crate::{DType, Dims, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum QuantizationOp {
    Quantize(Scaling),
    Dequantize(Scaling),
    MatMulInteger,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaling {
    axis: i64,
    block: Option<u64>,
    output_dtype: Option<DType>,
}

#[derive(Clone, Copy, Debug)]
pub enum Quantization {
    /// The operands are the values, the scale and perhaps the zero point.
    Quantize(Granularity),
    Dequantize(Granularity),
    /// The operands are A, B, and the zero points of those that have one.
    MatMulInteger {
        has_zero_points: [bool; 2],
    },
}

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy, Debug)]
pub enum Granularity {
    Tensor,
    Axis(usize),
    Blocks { axis: usize, size: u64 },
}

impl Scaling {
    fn parse(given: &mut Attributes) -> Result<Self> {
        Ok(Self {
            axis: given.int("axis")?.unwrap_or(1),
            block: given.count("block_size")?,
            output_dtype: given.dtype("output_dtype")?,
        })
    }

    fn granularity(self, inputs: &Inputs) -> Result<Granularity> {
        let [values, scale] = [0, 1].map(|position| inputs.spec(position));
        common_dtype(&[scale.dtype()], Accepts::Floats)?;
        let differs = |zero: &TensorSpec| zero.shape() != scale.shape() && zero.elements() != 1;
        if let Some(zero) = inputs.get(2).filter(|zero| differs(&zero.spec)) {
            refuse!(
                ShapeMismatch,
                "the zero point is {} and the scale is {scale}; give them one shape",
                zero.spec
            );
        }
        if scale.elements() == 1 && scale.shape().len() < 2 {
            return Ok(Granularity::Tensor);
        }
        let mut wanted = values.shape().to_vec();
        let axis = axis(self.axis, wanted.len())?;
        match self.block {
            Some(size) => wanted[axis] = wanted[axis].div_ceil(size),
            None => wanted = vec![wanted[axis]],
        }
        if scale.shape() != wanted {
            refuse!(
                ShapeMismatch,
                "the values are {values} and the scale is {scale}; make it one number, or {}",
                Dims(&wanted)
            );
        }
        Ok(self.block.map_or(Granularity::Axis(axis), |size| Granularity::Blocks { axis, size }))
    }
}

/// `zero_point` is the type of the zero point, if there is one.
fn check_quantized(dtype: DType, zero_point: Option<DType>) -> Result<()> {
    if !(dtype.is_fp8() || dtype.is_integer() && dtype.size() <= 4) {
        refuse!(TypeMismatch, "the quantised type is {dtype}; use fp8, or an integer of up to 32 bits");
    }
    common_dtype(&[dtype, zero_point.unwrap_or(dtype)], Accepts::Anything).map(drop)
}

fn integer_product(inputs: &Inputs) -> Result<(TensorSpec, Quantization)> {
    let operands = [0, 1].map(|position| inputs.spec(position));
    for (position, operand) in operands.into_iter().enumerate() {
        if !matches!(operand.dtype(), DType::I8 | DType::U8) {
            refuse!(TypeMismatch, "an operand is {}; make it i8 or u8, or use MatMul", operand.dtype());
        }
        let mut lines = operand.shape().to_vec();
        let [.., rows, columns] = &mut lines[..] else {
            refuse!(ShapeMismatch, "an operand is {operand}; make it a matrix, or a batch of them")
        };
        // A has a zero point for each row at most, and B for each column.
        let (count, across) = if position == 0 { (*rows, columns) } else { (*columns, rows) };
        *across = 1;
        if let Some(zero) = inputs.get(2 + position) {
            check_quantized(operand.dtype(), Some(zero.spec.dtype()))?;
            if zero.spec.shape() != [count] {
                check_broadcasts("a zero point", zero.spec.shape(), &lines)?;
            }
        }
    }
    let [a, b] = operands.map(|operand| TensorSpec::new(DType::I8, operand.shape()));
    let has_zero_points = [2, 3].map(|position| inputs.get(position).is_some());
    Ok((Gemm::default().shape(&[&a?, &b?])?.result, Quantization::MatMulInteger { has_zero_points }))
}

impl Signature for QuantizationOp {
    type Work = Quantization;

    const ROWS: &[Row<Self>] = &[
        ("QuantizeLinear", 2..=3, |given| Scaling::parse(given).map(QuantizationOp::Quantize)),
        ("DequantizeLinear", 2..=3, |given| Scaling::parse(given).map(QuantizationOp::Dequantize)),
        ("MatMulInteger", 2..=4, |_| Ok(QuantizationOp::MatMulInteger)),
    ];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        match self {
            QuantizationOp::Quantize(scaling) => {
                scaling.output_dtype.or(inputs.get(2).copied()).unwrap_or(DType::U8)
            }
            QuantizationOp::Dequantize(scaling) => scaling.output_dtype.unwrap_or(inputs[1]),
            QuantizationOp::MatMulInteger => DType::I32,
        }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Quantization>)> {
        let dtypes = inputs.dtypes();
        let dtype = self.dtype(&dtypes, 0);
        let quantization = match self {
            QuantizationOp::Quantize(scaling) => {
                common_dtype(&dtypes[..1], Accepts::Numbers)?;
                check_quantized(dtype, dtypes.get(2).copied())?;
                Quantization::Quantize(scaling.granularity(inputs)?)
            }
            QuantizationOp::Dequantize(scaling) => {
                common_dtype(&[dtype], Accepts::Floats)?;
                check_quantized(dtypes[0], dtypes.get(2).copied())?;
                Quantization::Dequantize(scaling.granularity(inputs)?)
            }
            QuantizationOp::MatMulInteger => {
                return integer_product(inputs).map(|(spec, product)| (spec, Resolved::Computed(product)));
            }
        };
        Ok((TensorSpec::new(dtype, inputs.spec(0).shape())?, Resolved::Computed(quantization)))
    }
}

impl Quantization {
    pub(super) fn cost(&self, operands: &[&TensorSpec], result: &TensorSpec) -> Cost {
        let moving = Cost::moving(2.0 * (operands[0].bytes() as f64 + result.bytes() as f64));
        let Quantization::MatMulInteger { .. } = self else { return moving };
        let terms = operands[0].shape().last().map_or(0.0, |&terms| terms as f64);
        Cost { dtype: DType::I8, flops: 2.0 * terms * result.elements() as f64, products: 1.0, ..moving }
    }
}

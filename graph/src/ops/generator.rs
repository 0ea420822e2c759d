//! Operations that make a tensor without reading any on the device. ONNX calls most of them generators.

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::inputs::extents;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Inputs, Role};
use crate::{Attribute, DType, HostTensor, Result, Scalar, TensorSpec, refuse};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Generator {
    Constant(HostTensor),
    Shape { start: Option<i64>, end: Option<i64> },
    Range,
    ConstantOfShape { shape: Option<Vec<i64>>, value: HostTensor },
}

/// The elements are `start`, `start + step`, and so on.
#[derive(Clone, Copy, Debug)]
pub struct Sequence {
    pub start: Scalar,
    pub step: Scalar,
}

impl Generator {
    fn constant(given: &mut Attributes) -> Result<Self> {
        let value = required(literal(given)?, "value")?;
        let Some(shape) = given.ints("shape")? else { return Ok(Generator::Constant(value)) };
        let spec = value.spec().reshaped(extents(&shape)?)?;
        HostTensor::from_scalars(&spec, value.scalars()).map(Generator::Constant)
    }

    fn constant_of_shape(given: &mut Attributes) -> Result<Self> {
        let value = literal(given)?.map_or_else(
            || {
                HostTensor::new([], [0_f32])
                    .and_then(|zero| zero.cast(given.dtype("dtype")?.unwrap_or(DType::F32)))
            },
            Ok,
        )?;
        if value.spec().elements() != 1 {
            refuse!(InvalidGraph, "value is {}; make it one number", value.spec());
        }
        Ok(Generator::ConstantOfShape { shape: given.ints("shape")?, value })
    }
}

impl Signature for Generator {
    type Work = Sequence;

    const ROWS: &[Row<Self>] = &[
        ("Shape", 1..=1, |given| Ok(Generator::Shape { start: given.int("start")?, end: given.int("end")? })),
        ("Range", 3..=3, |_| Ok(Generator::Range)),
        ("Constant", 0..=0, Generator::constant),
        ("ConstantOfShape", 0..=1, Generator::constant_of_shape),
    ];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        match self {
            Generator::Constant(value) | Generator::ConstantOfShape { value, .. } => value.dtype(),
            Generator::Shape { .. } => DType::I64,
            Generator::Range => inputs[0],
        }
    }

    fn role(&self, _: usize) -> Role {
        if let Generator::Shape { .. } = self { Role::Shape } else { Role::Value }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let literal = |value: HostTensor| Ok((value.spec().clone(), Resolved::Literal(value)));
        match self {
            Generator::Constant(value) => literal(value.clone()),
            Generator::Shape { start, end } => {
                let shape = inputs.spec(0).shape();
                let rank = shape.len() as i64;
                let clamped =
                    |number: i64| (if number < 0 { number + rank } else { number }).clamp(0, rank) as usize;
                let picked =
                    shape.get(clamped(start.unwrap_or(0))..clamped(end.unwrap_or(rank))).unwrap_or_default();
                literal(HostTensor::new(
                    [picked.len() as u64],
                    Vec::from_iter(picked.iter().map(|&extent| extent as i64)),
                )?)
            }
            Generator::Range => range(inputs),
            Generator::ConstantOfShape { shape, value } => Ok((
                value.spec().reshaped(extents(&inputs.required_ints(shape, 0, "shape")?)?)?,
                Resolved::Fill(value.at(0)),
            )),
        }
    }
}

/// Reads the attribute `value`, which is a tensor, or numbers with a `dtype`. By default, whole numbers are i64 and
/// others are f32.
fn literal(given: &mut Attributes) -> Result<Option<HostTensor>> {
    let Some(value) = given.take("value")? else { return Ok(None) };
    let parsed = |text: &String| match text.parse() {
        Ok(number) => Ok(number),
        Err(_) => refuse!(InvalidGraph, "value must hold numbers, \"inf\", \"-inf\" or \"nan\""),
    };
    let (exact, usual) = match value {
        Attribute::Tensor(tensor) => (tensor.clone(), tensor.dtype()),
        Attribute::Int(number) => (HostTensor::new([], [*number])?, DType::I64),
        Attribute::Ints(numbers) => (HostTensor::new([numbers.len() as u64], &numbers[..])?, DType::I64),
        Attribute::Float(number) => (HostTensor::new([], [*number])?, DType::F32),
        Attribute::Floats(numbers) => (HostTensor::new([numbers.len() as u64], &numbers[..])?, DType::F32),
        Attribute::Text(text) => (HostTensor::new::<f64>([], [parsed(text)?])?, DType::F32),
        Attribute::Texts(texts) => (
            HostTensor::new([texts.len() as u64], texts.iter().map(parsed).collect::<Result<Vec<f64>>>()?)?,
            DType::F32,
        ),
    };
    exact.convert(given.dtype("dtype")?.unwrap_or(usual)).map(Some)
}

fn range(inputs: &Inputs) -> Result<(TensorSpec, Resolved<Sequence>)> {
    let dtype = common_dtype(&inputs.dtypes(), Accepts::Numbers)?;
    let scalar = |position, name| match inputs.value(position, name)? {
        Some(value) if value.spec().elements() == 1 => Ok(value.at(0)),
        _ => refuse!(ShapeMismatch, "{name} must be one number"),
    };
    let start = scalar(0, "start")?;
    let limit = scalar(1, "limit")?;
    let step = scalar(2, "delta")?;
    let count = match (start, limit, step) {
        (Scalar::Int(start), Scalar::Int(limit), Scalar::Int(step)) if step != 0 => {
            let distance = (i128::from(limit) - i128::from(start)) * i128::from(step.signum());
            Some((distance.max(0) as u64).div_ceil(step.unsigned_abs()))
        }
        _ => Some((limit.to::<f64>() - start.to::<f64>()) / step.to::<f64>())
            .filter(|count| count.is_finite())
            .map(|count| count.ceil() as u64),
    };
    let Some(count) = count else {
        refuse!(InvalidRequest, "start, limit and delta must be finite, and delta must not be 0")
    };
    Ok((TensorSpec::new(dtype, [count])?, Resolved::Computed(Sequence { start, step })))
}

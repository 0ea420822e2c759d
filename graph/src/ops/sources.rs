//! Operations whose result is known without reading any tensor on the device.

use serde::{Deserialize, Serialize};

use super::catalogue::required;
use super::inputs::extents;
use super::{Accepts, Attributes, Form, Inputs, Op, common_dtype};
use crate::{Attribute, DType, HostTensor, Result, Scalar, TensorSpec, refuse};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    Constant(HostTensor),
    Shape { start: Option<i64>, end: Option<i64> },
    Range,
    ConstantOfShape { shape: Option<Vec<i64>>, value: HostTensor },
}

impl Source {
    pub(super) fn constant(given: &mut Attributes) -> Result<Op> {
        let value = required(literal(given)?, "value")?;
        let Some(shape) = given.ints("shape")? else { return Ok(Op::Source(Source::Constant(value))) };
        Ok(Op::Source(Source::Constant(HostTensor::from_scalars(
            &value.spec().reshaped(extents(&shape)?)?,
            value.scalars(),
        )?)))
    }

    pub(super) fn constant_of_shape(given: &mut Attributes) -> Result<Op> {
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
        Ok(Op::Source(Source::ConstantOfShape { shape: given.ints("shape")?, value }))
    }

    pub(super) fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Form)> {
        let literal = |value: HostTensor| Ok((value.spec().clone(), Form::Literal(value)));
        match self {
            Source::Constant(value) => literal(value.clone()),
            Source::Shape { start, end } => {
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
            Source::Range => range(inputs),
            Source::ConstantOfShape { shape, value } => Ok((
                value.spec().reshaped(extents(&inputs.required_ints(shape, 0, "shape")?)?)?,
                Form::Fill(value.at(0)),
            )),
        }
    }
}

/// `value` as a tensor, or as numbers with a `dtype`: i64 for whole ones by default, else f32.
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

fn range(inputs: &Inputs) -> Result<(TensorSpec, Form)> {
    let dtype = common_dtype(&inputs.dtypes(), Accepts::Numbers)?;
    let scalar = |position, name| match inputs.value(position, name)? {
        Some(value) if value.spec().elements() == 1 => Ok(value.at(0)),
        _ => refuse!(ShapeMismatch, "{name} must be one number"),
    };
    let (start, limit, step) = (scalar(0, "start")?, scalar(1, "limit")?, scalar(2, "delta")?);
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
    Ok((TensorSpec::new(dtype, [count])?, Form::Sequence { start, step }))
}

//! Computes small constants on the host, so that shapes can depend on them.

use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::ops::{Elementwise, Move, Primitive, Reduction, ReductionKind, Sequence};
use crate::{Domain, Error, HostTensor, Reason, Result, Scalar, TensorSpec, broadcast_strides};

/// Computes a primitive's result, or returns `None` if that is left to the device.
pub(super) fn evaluate(
    primitive: &Primitive,
    operands: &[&HostTensor],
    result: &TensorSpec,
) -> Result<Option<HostTensor>> {
    let shape = result.shape();
    let positions = 0..result.elements();
    let values: Vec<Scalar> = match primitive {
        Primitive::Fill(value) => positions.map(|_| *value).collect(),
        Primitive::Sequence(Sequence { start: Scalar::Int(start), step }) => positions
            .map(|count| Scalar::Int(start.wrapping_add((count as i64).wrapping_mul(step.to()))))
            .collect(),
        Primitive::Sequence(Sequence { start, step }) => positions
            .map(|count| Scalar::Float(start.to::<f64>() + count as f64 * step.to::<f64>()))
            .collect(),
        Primitive::Map(function) => apply(*function, operands, result),
        Primitive::Reduction(reduction) => match reduce_integers(reduction, operands[0]) {
            Some(values) => values,
            None => return Ok(None),
        },
        Primitive::Alias | Primitive::Choice(_) => {
            return pick(result, positions.map(|position| Ok((operands[0], position))));
        }
        Primitive::Move(Move::View { offset, strides }) => {
            return pick(
                result,
                positions.map(|position| {
                    Ok((operands[0], offset.wrapping_add(strided(position, shape, strides))))
                }),
            );
        }
        Primitive::Move(Move::Concat { axis }) => {
            // There may be any number of empty operands, and each would be visited once for every row.
            let filled =
                Vec::from_iter(operands.iter().copied().filter(|operand| !operand.bytes().is_empty()));
            return pick(
                result,
                concatenated(&filled, shape, *axis).take(result.elements() as usize).map(Ok),
            );
        }
        Primitive::Move(Move::Gather { axis }) => {
            return pick(
                result,
                positions.map(|position| Ok((operands[0], gathered(operands, *axis, position)?))),
            );
        }
        _ => return Ok(None),
    };
    HostTensor::from_scalars(result, values).map(Some)
}

/// Copies elements bit for bit.
fn pick<'a>(
    result: &TensorSpec,
    sources: impl Iterator<Item = Result<(&'a HostTensor, u64)>>,
) -> Result<Option<HostTensor>> {
    let size = result.dtype().size();
    let mut bytes = Vec::new();
    for source in sources {
        let (tensor, position) = source?;
        bytes.extend_from_slice(&tensor.bytes()[position as usize * size..][..size]);
    }
    HostTensor::from_bytes(result.clone(), bytes).map(Some)
}

fn strided(position: u64, shape: &[u64], strides: &[i64]) -> u64 {
    let step = |(rest, offset): (u64, i64), (extent, stride): (&u64, &i64)| {
        (rest / extent, offset + (rest % extent) as i64 * stride)
    };
    shape.iter().zip(strides).rev().fold((position, 0), step).1 as u64
}

fn apply(function: Elementwise, operands: &[&HostTensor], result: &TensorSpec) -> Vec<Scalar> {
    let shape = result.shape();
    let strides =
        Vec::from_iter(operands.iter().map(|operand| broadcast_strides(operand.shape(), shape.len())));
    let dtypes = Vec::from_iter(operands.iter().map(|operand| operand.dtype()));
    let domain = function.domain(&dtypes, result.dtype());
    let element = |position| {
        let [x, y, z] = [0, 1, 2].map(|index| match operands.get(index) {
            Some(operand) => operand.at(strided(position, shape, &strides[index])),
            None => Scalar::Int(0),
        });
        match domain {
            Domain::Int => Scalar::Int(function.of_ints(x.to(), y.to(), z.to())),
            Domain::U64 => Scalar::Unsigned(function.of_u64s(x.to(), y.to(), z.to())),
            Domain::F32 | Domain::F64 => Scalar::Float(function.of_floats(x.to(), y.to(), z.to())),
        }
    };
    (0..result.elements()).map(element).collect()
}

fn concatenated<'a>(
    operands: &[&'a HostTensor],
    shape: &[u64],
    axis: usize,
) -> impl Iterator<Item = (&'a HostTensor, u64)> {
    (0..shape[..axis].iter().product()).flat_map(move |outer: u64| {
        operands.iter().flat_map(move |&operand| {
            let run: u64 = operand.shape()[axis..].iter().product();
            (outer * run..(outer + 1) * run).map(move |position| (operand, position))
        })
    })
}

fn gathered(operands: &[&HostTensor], axis: usize, position: u64) -> Result<u64> {
    let shape = operands[0].shape();
    let count = operands[1].spec().elements();
    let extent = shape[axis];
    let inner = shape[axis + 1..].iter().product::<u64>();
    let index: i64 = operands[1].at(position / inner % count).to();
    let row = if index < 0 { extent.checked_add_signed(index) } else { Some(index as u64) };
    let row = row.filter(|&row| row < extent).ok_or_else(|| Error::index_out_of_range(index, extent))?;
    Ok((position / inner / count * extent + row) * inner + position % inner)
}

/// Folds only the reductions that shapes need: sums, products, maxima and minima of a short vector of integers.
fn reduce_integers(reduction: &Reduction, operand: &HostTensor) -> Option<Vec<Scalar>> {
    let length: u64 = reduction.axes.iter().map(|&axis| operand.shape()[axis]).product();
    if operand.dtype().domain() != Domain::Int
        || length != operand.spec().elements()
        || length > MAX_FOLDED_ELEMENTS
    {
        return None;
    }
    let values: Vec<i64> = operand.scalars().map(Scalar::to).collect();
    let sum = |values: &[i64]| Scalar::Int(values.iter().fold(0, |sum, &value| sum.wrapping_add(value)));
    Some(match reduction.kind {
        ReductionKind::Sum => vec![sum(&values)],
        ReductionKind::Product => {
            vec![Scalar::Int(values.iter().fold(1, |product, &value| product.wrapping_mul(value)))]
        }
        ReductionKind::Max => vec![Scalar::Int(*values.iter().max()?)],
        ReductionKind::Min => vec![Scalar::Int(*values.iter().min()?)],
        ReductionKind::CumSum { exclusive, reverse: false } => {
            (0..values.len()).map(|end| sum(&values[..end + usize::from(!exclusive)])).collect()
        }
        _ => return None,
    })
}

impl Error {
    pub fn index_out_of_range(index: i64, extent: u64) -> Self {
        let remedy = extent
            .checked_sub(1)
            .map_or("no index can be in it".to_owned(), |last| format!("use -{extent} to {last}"));
        Reason::IndexOutOfRange.error(format!("the index {index} lies outside an axis of {extent}; {remedy}"))
    }
}

//! Operations that rearrange elements without changing them.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::bounds::Bounds;
use super::elementwise::broadcast_or_refuse;
use super::inputs::{axis, distinct_axes, extents};
use super::signature::{MANY, Resolved, Row, Signature};
use super::type_rule::{Accepts, check_indices, common_dtype};
use super::{Inputs, Role};
use crate::limits::MAX_FOLDED_ELEMENTS;
use crate::spec::check_rank;
use crate::{Dims, Part, Result, TensorSpec, broadcast_strides, dense_strides, refuse};

/// A list that is `None` here may come as an input instead.
type Ints = Option<Vec<i64>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Movement {
    Identity,
    Reshape { shape: Ints, allow_zero: bool },
    Squeeze { axes: Ints },
    Unsqueeze { axes: Ints },
    Transpose { order: Ints },
    Expand { shape: Ints },
    Slice(Box<Bounds>),
    Split { axis: i64, sizes: Ints, count: Option<i64> },
    Concat { axis: i64 },
    Gather { axis: i64 },
}

/// What a movement comes to if it changes more than the shape.
#[derive(Clone, Debug)]
pub enum Move {
    /// The result is the operand's elements from `offset`, with a stride for each of the result's axes.
    View {
        offset: u64,
        strides: Vec<i64>,
    },
    Concat {
        axis: usize,
    },
    Gather {
        axis: usize,
    },
}

fn parse_split(given: &mut Attributes) -> Result<Movement> {
    let sizes = given.ints("split")?;
    let count = given.int("num_outputs")?;
    Ok(Movement::Split { axis: given.int("axis")?.unwrap_or(0), sizes, count })
}

impl Signature for Movement {
    type Work = Move;

    const ROWS: &[Row<Self>] = &[
        ("Identity", 1..=1, |_| Ok(Movement::Identity)),
        ("Gather", 2..=2, |given| Ok(Movement::Gather { axis: given.int("axis")?.unwrap_or(0) })),
        ("Reshape", 1..=2, |given| {
            Ok(Movement::Reshape { shape: given.ints("shape")?, allow_zero: given.flag("allowzero")? })
        }),
        ("Transpose", 1..=1, |given| Ok(Movement::Transpose { order: given.ints("perm")? })),
        ("Slice", 1..=5, |given| Ok(Movement::Slice(Bounds::parse(given)?))),
        ("Concat", 1..=MANY, |given| Ok(Movement::Concat { axis: required(given.int("axis")?, "axis")? })),
        ("Split", 1..=2, parse_split),
        ("Expand", 1..=2, |given| Ok(Movement::Expand { shape: given.ints("shape")? })),
        ("Squeeze", 1..=2, |given| Ok(Movement::Squeeze { axes: given.ints("axes")? })),
        ("Unsqueeze", 1..=2, |given| Ok(Movement::Unsqueeze { axes: given.ints("axes")? })),
    ];

    fn role(&self, position: usize) -> Role {
        let reads_every_input = matches!(self, Movement::Concat { .. } | Movement::Gather { .. });
        if position == 0 || reads_every_input { Role::Data } else { Role::Value }
    }

    fn named_results(&self) -> Option<RangeInclusive<usize>> {
        let Movement::Split { sizes, count, .. } = self else { return None };
        let most = MAX_FOLDED_ELEMENTS as usize;
        let stated = sizes.as_ref().map(Vec::len).or(count.map(|count| count as usize));
        Some(stated.filter(|stated| (1..=most).contains(stated)).map_or(1..=most, |stated| stated..=stated))
    }

    fn can_fail(&self) -> bool {
        matches!(self, Movement::Gather { .. })
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let input = inputs.spec(0);
        let shape = input.shape();
        let rank = input.shape().len();
        let (result, resolved) = match self {
            Movement::Identity => (shape.to_vec(), Resolved::Alias),
            Movement::Reshape { shape, allow_zero } => {
                (reshape(input, &inputs.required_ints(shape, 1, "shape")?, *allow_zero)?, Resolved::Alias)
            }
            Movement::Squeeze { axes } => (squeeze(shape, inputs.ints(axes, 1, "axes")?)?, Resolved::Alias),
            Movement::Unsqueeze { axes } => {
                (unsqueeze(shape, &inputs.required_ints(axes, 1, "axes")?)?, Resolved::Alias)
            }
            Movement::Transpose { order } => transpose(shape, order.as_deref())?,
            Movement::Expand { shape: wanted } => {
                let result =
                    broadcast_or_refuse(shape, &extents(&inputs.required_ints(wanted, 1, "shape")?)?)?;
                let strides = broadcast_strides(shape, result.len());
                (result, view(0, strides))
            }
            Movement::Slice(bounds) => {
                let region = bounds.resolve(inputs, 1)?;
                (region.shape, view(region.offset, region.strides))
            }
            Movement::Split { axis: number, sizes, count } => {
                let Part { index, count: parts, .. } = inputs.part;
                if let Some(count) = count.filter(|&count| count != i64::from(parts)) {
                    refuse!(
                        InvalidGraph,
                        "num_outputs is {count}, and outputs names {parts}; make them agree"
                    );
                }
                split(
                    shape,
                    axis(*number, rank)?,
                    inputs.ints(sizes, 1, "split")?,
                    index.into(),
                    parts.into(),
                )?
            }
            Movement::Concat { axis: number } => concat(inputs, axis(*number, rank)?)?,
            Movement::Gather { axis: number } => gather(shape, inputs.spec(1), axis(*number, rank)?)?,
        };
        let result = input.reshaped(result)?;
        let is_in_place = matches!(&resolved, Resolved::Computed(Move::View { offset: 0, strides }) if is_dense(&result, strides))
            && result.elements() == input.elements();
        Ok((result, if is_in_place { Resolved::Alias } else { resolved }))
    }
}

fn view(offset: u64, strides: Vec<i64>) -> Resolved<Move> {
    Resolved::Computed(Move::View { offset, strides })
}

fn is_dense(spec: &TensorSpec, strides: &[i64]) -> bool {
    spec.shape()
        .iter()
        .zip(strides)
        .zip(dense_strides(spec.shape()))
        .all(|((&extent, &stride), dense)| extent == 1 || stride == dense)
}

fn reshape(input: &TensorSpec, wanted: &[i64], allow_zero: bool) -> Result<Vec<u64>> {
    check_rank(wanted.len())?;
    let extent = |(axis, &number): (usize, &i64)| match number {
        -1 => Some(1),
        0 if !allow_zero => input.shape().get(axis).copied(),
        _ => u64::try_from(number).ok(),
    };
    let fitted = wanted.iter().enumerate().map(extent).collect::<Option<Vec<u64>>>().and_then(|mut shape| {
        let product =
            |shape: &[u64]| shape.iter().try_fold(1_u64, |product, &extent| product.checked_mul(extent));
        match Vec::from_iter((0..wanted.len()).filter(|&axis| wanted[axis] == -1))[..] {
            [] => {}
            [inferred] => shape[inferred] = input.elements().checked_div(product(&shape)?)?,
            _ => return None,
        }
        (product(&shape)? == input.elements()).then_some(shape)
    });
    match fitted {
        Some(shape) => Ok(shape),
        None => refuse!(
            ShapeMismatch,
            "{} cannot be reshaped to {wanted:?}: the count of elements must stay, and only one extent may be -1",
            Dims(input.shape())
        ),
    }
}

fn squeeze(shape: &[u64], axes: Ints) -> Result<Vec<u64>> {
    let Some(axes) = axes else { return Ok(shape.iter().copied().filter(|&extent| extent != 1).collect()) };
    let axes = distinct_axes(&axes, shape.len())?;
    if let Some(axis) = axes.iter().find(|&&axis| shape[axis] != 1) {
        refuse!(ShapeMismatch, "axis {axis} of {} is not 1, so it cannot be squeezed", Dims(shape));
    }
    Ok((0..shape.len()).filter(|axis| !axes.contains(axis)).map(|axis| shape[axis]).collect())
}

fn unsqueeze(shape: &[u64], axes: &[i64]) -> Result<Vec<u64>> {
    let rank = shape.len() + axes.len();
    check_rank(rank)?;
    let axes = distinct_axes(axes, rank)?;
    let mut old = shape.iter().copied();
    Ok((0..rank).filter_map(|axis| if axes.contains(&axis) { Some(1) } else { old.next() }).collect())
}

fn transpose(shape: &[u64], order: Option<&[i64]>) -> Result<(Vec<u64>, Resolved<Move>)> {
    let order = order
        .map_or_else(|| Ok((0..shape.len()).rev().collect()), |order| distinct_axes(order, shape.len()))?;
    if order.len() != shape.len() {
        refuse!(
            ShapeMismatch,
            "perm has {} axes, and the tensor is {}; name each of its axes",
            order.len(),
            Dims(shape)
        );
    }
    let dense = dense_strides(shape);
    let (result, strides) = order.iter().map(|&axis| (shape[axis], dense[axis])).unzip();
    Ok((result, view(0, strides)))
}

fn split(
    shape: &[u64],
    axis: usize,
    sizes: Ints,
    part: usize,
    parts: usize,
) -> Result<(Vec<u64>, Resolved<Move>)> {
    let extent = shape[axis];
    let (start, size) = match sizes.as_deref().map(extents).transpose()? {
        Some(sizes)
            if sizes.len() != parts
                || sizes.iter().fold(0, |sum: u64, &size| sum.saturating_add(size)) != extent =>
        {
            refuse!(
                ShapeMismatch,
                "split must hold {parts} sizes that add up to {extent}, the extent of axis {axis}"
            )
        }
        Some(sizes) => (sizes[..part].iter().sum(), sizes[part]),
        None => {
            let size = extent.div_ceil(parts as u64);
            let start = extent.min(size * part as u64);
            (start, size.min(extent - start))
        }
    };
    let mut result = shape.to_vec();
    let strides = dense_strides(shape);
    result[axis] = size;
    Ok((result, view(start * strides[axis] as u64, strides)))
}

fn concat(inputs: &Inputs, axis: usize) -> Result<(Vec<u64>, Resolved<Move>)> {
    common_dtype(&inputs.dtypes(), Accepts::Anything)?;
    let first = inputs.spec(0).shape();
    let mut total = 0_u64;
    for shape in inputs.specs().iter().map(|spec| spec.shape()) {
        if shape.len() != first.len()
            || (0..first.len()).any(|other| other != axis && shape[other] != first[other])
        {
            refuse!(ShapeMismatch, "{} and {} may differ only along axis {axis}", Dims(first), Dims(shape));
        }
        total = total.saturating_add(shape[axis]);
    }
    Ok(([&first[..axis], &[total], &first[axis + 1..]].concat(), Resolved::Computed(Move::Concat { axis })))
}

fn gather(shape: &[u64], indices: &TensorSpec, axis: usize) -> Result<(Vec<u64>, Resolved<Move>)> {
    check_indices(indices.dtype())?;
    Ok((
        [&shape[..axis], indices.shape(), &shape[axis + 1..]].concat(),
        Resolved::Computed(Move::Gather { axis }),
    ))
}

//! Operations that rearrange elements without changing them.

use serde::{Deserialize, Serialize};

use super::elementwise::stretch;
use super::inputs::{axis, distinct_axes, extents};
use super::{Accepts, Attributes, Form, Inputs, Op, common_dtype};
use crate::spec::check_rank;
use crate::{DType, Dims, Result, TensorSpec, broadcast_strides, dense_strides, refuse};

/// A list that is `None` here may come as an input instead.
type Ints = Option<Vec<i64>>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Movement {
    Identity,
    Reshape {
        shape: Ints,
        allow_zero: bool,
    },
    Squeeze {
        axes: Ints,
    },
    Unsqueeze {
        axes: Ints,
    },
    Transpose {
        order: Ints,
    },
    Expand {
        shape: Ints,
    },
    /// Starts, ends, axes and steps.
    Slice(Box<[Ints; 4]>),
    /// One of a split's parts. The graph's check makes a node of each.
    Split {
        axis: i64,
        sizes: Ints,
        part: usize,
        parts: usize,
    },
    Concat {
        axis: i64,
    },
    Gather {
        axis: i64,
    },
}

impl Movement {
    pub(super) fn slice(given: &mut Attributes) -> Result<Op> {
        Ok(Op::Movement(Movement::Slice(Box::new([
            given.ints("starts")?,
            given.ints("ends")?,
            given.ints("axes")?,
            given.ints("steps")?,
        ]))))
    }

    pub(super) fn split(given: &mut Attributes) -> Result<Op> {
        let (sizes, count) = (given.ints("split")?, given.int("num_outputs")?);
        let parts = count.map_or(sizes.as_ref().map_or(0, Vec::len), |count| count as usize);
        Ok(Op::Movement(Movement::Split { axis: given.int("axis")?.unwrap_or(0), sizes, part: 0, parts }))
    }

    pub(super) fn reads_every_input(&self) -> bool {
        matches!(self, Movement::Concat { .. } | Movement::Gather { .. })
    }

    pub(super) fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Form)> {
        let input = inputs.spec(0);
        let (shape, rank) = (input.shape(), input.shape().len());
        let (result, form) = match self {
            Movement::Identity => (shape.to_vec(), Form::Alias),
            Movement::Reshape { shape, allow_zero } => {
                (reshape(input, &inputs.required_ints(shape, 1, "shape")?, *allow_zero)?, Form::Alias)
            }
            Movement::Squeeze { axes } => (squeeze(shape, inputs.ints(axes, 1, "axes")?)?, Form::Alias),
            Movement::Unsqueeze { axes } => {
                (unsqueeze(shape, &inputs.required_ints(axes, 1, "axes")?)?, Form::Alias)
            }
            Movement::Transpose { order } => transpose(shape, order.as_deref())?,
            Movement::Expand { shape: wanted } => {
                let result = stretch(shape, &extents(&inputs.required_ints(wanted, 1, "shape")?)?)?;
                let strides = broadcast_strides(shape, result.len());
                (result, Form::View { offset: 0, strides })
            }
            Movement::Slice(lists) => slice(inputs, lists)?,
            Movement::Split { axis: number, sizes, part, parts } => {
                split(shape, axis(*number, rank)?, inputs.ints(sizes, 1, "split")?, *part, *parts)?
            }
            Movement::Concat { axis: number } => concat(inputs, axis(*number, rank)?)?,
            Movement::Gather { axis: number } => gather(shape, inputs.spec(1), axis(*number, rank)?)?,
        };
        let result = input.reshaped(result)?;
        let is_in_place = matches!(&form, Form::View { offset: 0, strides } if is_dense(&result, strides))
            && result.elements() == input.elements();
        Ok((result, if is_in_place { Form::Alias } else { form }))
    }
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
    let (axes, mut old) = (distinct_axes(axes, rank)?, shape.iter().copied());
    Ok((0..rank).filter_map(|axis| if axes.contains(&axis) { Some(1) } else { old.next() }).collect())
}

fn transpose(shape: &[u64], order: Option<&[i64]>) -> Result<(Vec<u64>, Form)> {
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
    Ok((result, Form::View { offset: 0, strides }))
}

fn slice(inputs: &Inputs, [starts, ends, axes, steps]: &[Ints; 4]) -> Result<(Vec<u64>, Form)> {
    let (starts, ends) = (inputs.required_ints(starts, 1, "starts")?, inputs.required_ints(ends, 2, "ends")?);
    let axes = inputs.ints(axes, 3, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = inputs.ints(steps, 4, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
    if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
        refuse!(ShapeMismatch, "starts, ends, axes and steps must be equally long, and no step may be 0");
    }
    let mut shape = inputs.spec(0).shape().to_vec();
    let (mut offset, mut strides) = (0, dense_strides(&shape));
    for (index, axis) in distinct_axes(&axes, shape.len())?.into_iter().enumerate() {
        let (extent, step) = (shape[axis] as i64, steps[index]);
        let from_start = |number: i64| if number < 0 { number + extent } else { number };
        let last = if step > 0 { extent } else { extent - 1 };
        let (start, end) = (
            from_start(starts[index]).max(0).min(last),
            from_start(ends[index]).max(step.signum().min(0)).min(last),
        );
        shape[axis] = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs());
        offset += if shape[axis] > 0 { (start * strides[axis]) as u64 } else { 0 };
        strides[axis] *= if shape[axis] > 1 { step } else { 0 };
    }
    Ok((shape, Form::View { offset, strides }))
}

fn split(shape: &[u64], axis: usize, sizes: Ints, part: usize, parts: usize) -> Result<(Vec<u64>, Form)> {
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
    let (mut result, strides) = (shape.to_vec(), dense_strides(shape));
    result[axis] = size;
    Ok((result, Form::View { offset: start * strides[axis] as u64, strides }))
}

fn concat(inputs: &Inputs, axis: usize) -> Result<(Vec<u64>, Form)> {
    common_dtype(&inputs.dtypes(), Accepts::Anything)?;
    let (first, mut total) = (inputs.spec(0).shape(), 0_u64);
    for shape in inputs.specs().iter().map(|spec| spec.shape()) {
        if shape.len() != first.len()
            || (0..first.len()).any(|other| other != axis && shape[other] != first[other])
        {
            refuse!(ShapeMismatch, "{} and {} may differ only along axis {axis}", Dims(first), Dims(shape));
        }
        total = total.saturating_add(shape[axis]);
    }
    Ok(([&first[..axis], &[total], &first[axis + 1..]].concat(), Form::Concat { axis }))
}

fn gather(shape: &[u64], indices: &TensorSpec, axis: usize) -> Result<(Vec<u64>, Form)> {
    if ![DType::I32, DType::I64].contains(&indices.dtype()) {
        refuse!(TypeMismatch, "the indices are {}; make them i32 or i64", indices.dtype());
    }
    Ok(([&shape[..axis], indices.shape(), &shape[axis + 1..]].concat(), Form::Gather { axis }))
}

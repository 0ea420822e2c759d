//! The starts, ends, axes and steps that pick a part of a tensor, as in ONNX's `Slice`.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::attributes::Attributes;
use super::inputs::distinct_axes;
use crate::{Result, dense_strides, refuse};

/// A list that is `None` here may come as an input instead.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    starts: Option<Vec<i64>>,
    ends: Option<Vec<i64>>,
    axes: Option<Vec<i64>>,
    steps: Option<Vec<i64>>,
}

/// Where the picked elements lie in their tensor.
#[derive(Clone, Debug)]
pub struct Region {
    pub shape: Vec<u64>,
    pub offset: u64,
    pub strides: Vec<i64>,
}

impl Bounds {
    pub(super) fn parse(given: &mut Attributes) -> Result<Box<Self>> {
        Ok(Box::new(Self {
            starts: given.ints("starts")?,
            ends: given.ints("ends")?,
            axes: given.ints("axes")?,
            steps: given.ints("steps")?,
        }))
    }

    /// Picks from the first input. The lists that are inputs start at the position `first`.
    pub(super) fn resolve(&self, inputs: &Inputs, first: usize) -> Result<Region> {
        let starts = inputs.required_ints(&self.starts, first, "starts")?;
        let ends = inputs.required_ints(&self.ends, first + 1, "ends")?;
        let axes =
            inputs.ints(&self.axes, first + 2, "axes")?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = inputs.ints(&self.steps, first + 3, "steps")?.unwrap_or_else(|| vec![1; starts.len()]);
        if [&ends, &axes, &steps].iter().any(|list| list.len() != starts.len()) || steps.contains(&0) {
            refuse!(ShapeMismatch, "starts, ends, axes and steps must be equally long, and no step may be 0");
        }
        let mut shape = inputs.spec(0).shape().to_vec();
        let mut offset = 0;
        let mut strides = dense_strides(&shape);
        for (index, axis) in distinct_axes(&axes, shape.len())?.into_iter().enumerate() {
            let extent = shape[axis] as i64;
            let step = steps[index];
            let from_start = |number: i64| if number < 0 { number + extent } else { number };
            let last = if step > 0 { extent } else { extent - 1 };
            let start = from_start(starts[index]).max(0).min(last);
            let end = from_start(ends[index]).max(step.signum().min(0)).min(last);
            shape[axis] = (((end - start) * step.signum()).max(0) as u64).div_ceil(step.unsigned_abs());
            offset += if shape[axis] > 0 { (start * strides[axis]) as u64 } else { 0 };
            strides[axis] *= if shape[axis] > 1 { step } else { 0 };
        }
        Ok(Region { shape, offset, strides })
    }
}

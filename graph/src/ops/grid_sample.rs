//! `GridSample`, which interpolates each channel at positions that another tensor gives.

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::signature::{Resolved, Row, Signature};
use super::sliding::spatial_extents;
use super::type_rule::{Accepts, common_dtype};
use super::{Cost, Inputs};
use crate::{Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GridSample {
    /// The taps along each axis: 1 for the nearest element, 2 for a linear interpolation and 4 for a cubic one.
    pub taps: u64,
    pub outside: Outside,
    pub aligns_corners: bool,
}

/// What lies beyond the input's edges.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outside {
    Zeros,
    Border,
    Reflection,
}

fn parse(given: &mut Attributes) -> Result<GridSample> {
    let modes = [("nearest", 1), ("linear", 2), ("bilinear", 2), ("cubic", 4), ("bicubic", 4)];
    let paddings =
        [("zeros", Outside::Zeros), ("border", Outside::Border), ("reflection", Outside::Reflection)];
    Ok(GridSample {
        taps: given.choice("mode", &modes)?.unwrap_or(2),
        outside: given.choice("padding_mode", &paddings)?.unwrap_or(Outside::Zeros),
        aligns_corners: given.flag("align_corners")?,
    })
}

impl Signature for GridSample {
    type Work = Self;

    const ROWS: &[Row<Self>] = &[("GridSample", 2..=2, parse)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self>)> {
        inputs
            .dtypes()
            .into_iter()
            .try_for_each(|dtype| common_dtype(&[dtype], Accepts::Floats).map(drop))?;
        let [input, grid] = [0, 1].map(|position| inputs.spec(position));
        let spatial = spatial_extents(input)?;
        match grid.shape() {
            [batch, points @ .., coordinates]
                if *batch == input.shape()[0]
                    && points.len() == spatial.len()
                    && *coordinates == spatial.len() as u64
                    && !spatial.contains(&0) =>
            {
                Ok((input.reshaped([&input.shape()[..2], points].concat())?, Resolved::Computed(*self)))
            }
            _ => refuse!(
                ShapeMismatch,
                "the input is {input} and the grid is {grid}; the grid must have the input's batch and rank, and end in \
                 one coordinate for each spatial axis, none of which may be empty"
            ),
        }
    }
}

impl GridSample {
    pub(super) fn cost(&self, result: &TensorSpec) -> Cost {
        Cost::moving(2.0 * result.bytes() as f64 * (self.taps as f64).powi(result.shape().len() as i32 - 2))
    }
}

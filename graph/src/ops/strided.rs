//! Operations on the elements that an offset and strides pick, as those of a view in NumPy do.

use serde::{Deserialize, Serialize};

use super::signature::{Resolved, Row, Signature};
use super::strides::{Strided, Strides, shifts};
use super::{Inputs, Move, Primitive};
use crate::{Result, TensorSpec};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StridedOp {
    Read(Box<Strides>),
    /// Gives a copy of the first input, with the second in place of the picked elements.
    Scatter(Box<Strides>),
}

impl Signature for StridedOp {
    type Work = Primitive;

    const ROWS: &[Row<Self>] = &[
        ("AsStrided", 1..=2, |given| Ok(StridedOp::Read(Strides::parse(given)?))),
        ("AsStridedScatter", 2..=3, |given| Ok(StridedOp::Scatter(Strides::parse(given)?))),
    ];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Primitive>)> {
        let whole = inputs.spec(0);
        let is_scatter = matches!(self, StridedOp::Scatter(_));
        let (region, shift) = match self {
            StridedOp::Read(strides) => (strides.resolve(whole)?, inputs.get(1)),
            StridedOp::Scatter(strides) => (strides.resolve_target(inputs)?, inputs.get(2)),
        };
        let shifts = shift.map(|shift| shifts(&shift.spec, &region, whole)).transpose()?;
        if is_scatter && region.shape.contains(&0) {
            return Ok((whole.clone(), Resolved::Alias));
        }
        let result = if is_scatter { whole.clone() } else { whole.reshaped(&region.shape[..])? };
        let primitive = if is_scatter || shifts.is_some() {
            Primitive::Strided(Strided { region, is_scatter, shifts })
        } else {
            Primitive::Move(Move::View { offset: region.offset, strides: region.strides })
        };
        Ok((result, Resolved::Computed(primitive)))
    }
}

//! Operations that say what a launch does to its inputs' memory.

use serde::{Deserialize, Serialize};

use super::bounds::{Bounds, Region};
use super::elementwise::check_broadcasts;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Inputs, Role, Strides};
use crate::{DType, Result, TensorSpec, refuse};

/// The bounds of an assignment follow the state and its new value.
const FIRST_BOUND: usize = 2;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum StateOp {
    /// Overwrites its first input, or a part of that, with its second. The result is the whole new state.
    Assign(Box<Bounds>),
    /// The same, for a part that an offset and strides pick.
    AssignStrided(Box<Strides>),
    /// Makes a failed launch leave the graph's state as it was. The input is a flag, which takes the failure instead.
    Spare,
    /// Lets the launch reuse the memory of this input, which the result equals.
    Donate,
}

#[derive(Clone, Debug)]
pub enum StateChange {
    /// Without a region, the whole state is written.
    Assign(Option<Region>),
    Spare,
}

impl Signature for StateOp {
    type Work = StateChange;

    const ROWS: &[Row<Self>] = &[
        ("Assign", 2..=6, |given| Ok(StateOp::Assign(Bounds::parse(given)?))),
        ("AssignStrided", 2..=2, |given| Ok(StateOp::AssignStrided(Strides::parse(given)?))),
        ("SpareState", 1..=1, |_| Ok(StateOp::Spare)),
        ("Donate", 1..=1, |_| Ok(StateOp::Donate)),
    ];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let state = inputs.spec(0);
        let resolved = match self {
            StateOp::Assign(bounds) => {
                Resolved::Computed(StateChange::Assign(assigned_region(inputs, bounds)?))
            }
            StateOp::AssignStrided(strides) => {
                Resolved::Computed(StateChange::Assign(Some(strides.resolve_target(inputs)?)))
            }
            StateOp::Spare if state.dtype() != DType::Bool => {
                refuse!(TypeMismatch, "the flag is {state}; make it one bool")
            }
            StateOp::Spare if state.elements() != 1 => {
                refuse!(ShapeMismatch, "the flag is {state}; make it one bool")
            }
            StateOp::Spare => Resolved::Computed(StateChange::Spare),
            StateOp::Donate => Resolved::Alias,
        };
        Ok((state.clone(), resolved))
    }

    fn role(&self, position: usize) -> Role {
        if position < FIRST_BOUND { Role::Data } else { Role::Value }
    }

    fn written_inputs(&self) -> &[usize] {
        if *self == StateOp::Donate { &[] } else { &[0] }
    }
}

fn assigned_region(inputs: &Inputs, bounds: &Bounds) -> Result<Option<Region>> {
    let state = inputs.spec(0);
    let value = inputs.spec(1);
    if *bounds == Bounds::default() && inputs.specs().len() == FIRST_BOUND {
        if state != value {
            refuse!(
                ShapeMismatch,
                "the state is {state} and its new value is {value}; they must be the same"
            );
        }
        return Ok(None);
    }
    common_dtype(&[state.dtype(), value.dtype()], Accepts::Anything)?;
    let region = bounds.resolve(inputs, FIRST_BOUND)?;
    check_broadcasts("the part's new value", value.shape(), &region.shape)?;
    Ok(Some(region))
}

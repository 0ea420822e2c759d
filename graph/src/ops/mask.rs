//! `CheckMask` passes a tensor on, and fails the launch unless each of its elements is 0 or 1.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::signature::{Resolved, Row, Signature};
use crate::{DType, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckMask;

impl Signature for CheckMask {
    type Work = ();

    const ROWS: &[Row<Self>] = &[("CheckMask", 1..=1, |_| Ok(CheckMask))];

    fn can_fail(&self) -> bool {
        true
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<()>)> {
        let mask = inputs.spec(0);
        if mask.dtype() != DType::F32 {
            refuse!(TypeMismatch, "the mask is {}; cast it to f32", mask.dtype());
        }
        Ok((mask.clone(), Resolved::Computed(())))
    }
}

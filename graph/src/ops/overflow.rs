//! `CheckOverflow` passes an f16 tensor on, and fails the launch if it holds an infinity or NaN.
//!
//! Its optional second input has one f32 for each row of a batch. The rows where that is NaN may hold NaN too.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::signature::{Resolved, Row, Signature};
use crate::{DType, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckOverflow;

impl Signature for CheckOverflow {
    /// The number of rows that the second operand can exempt from the check, if it applies.
    type Work = Option<u64>;

    const ROWS: &[Row<Self>] = &[("CheckOverflow", 1..=2, |_| Ok(CheckOverflow))];

    fn can_fail(&self) -> bool {
        true
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let checked = inputs.spec(0);
        if checked.dtype() != DType::F16 {
            refuse!(
                TypeMismatch,
                "the operand is {}, and only f16 is checked; remove this node",
                checked.dtype()
            );
        }
        let exemptions = inputs.get(1).map(|known| &known.spec);
        if let Some(exemptions) = exemptions.filter(|spec| spec.dtype() != DType::F32) {
            refuse!(TypeMismatch, "the exemptions are {}; make them f32", exemptions.dtype());
        }
        // A model may have merged the batch with the next axis. If the batch is not in front, no row is exempt.
        let leading = checked.shape().first().copied().unwrap_or(1);
        let rows =
            exemptions.map(TensorSpec::elements).filter(|&rows| rows > 0 && leading.is_multiple_of(rows));
        Ok((checked.clone(), Resolved::Computed(rows)))
    }
}

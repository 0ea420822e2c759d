//! `If` gives one of two values, by a condition that is known before the launch. Only that one is computed.

use serde::{Deserialize, Serialize};

use super::inputs::check_one_number;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use super::{Inputs, Role};
use crate::{DType, Result, TensorSpec};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Choice;

impl Signature for Choice {
    /// The position of the chosen operand.
    type Work = usize;

    const ROWS: &[Row<Self>] = &[("If", 3..=3, |_| Ok(Choice))];

    fn dtype(&self, inputs: &[DType], _: usize) -> DType {
        inputs[1]
    }

    fn role(&self, position: usize) -> Role {
        if position == 0 { Role::Value } else { Role::Data }
    }

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<usize>)> {
        let dtypes = inputs.dtypes();
        common_dtype(&dtypes[..1], Accepts::Booleans)?;
        common_dtype(&dtypes[1..], Accepts::Anything)?;
        check_one_number("the condition", inputs.spec(0))?;
        let holds =
            inputs.value(0, "the condition")?.is_some_and(|condition| condition.at(0).to::<i64>() != 0);
        let chosen = usize::from(!holds);
        Ok((inputs.spec(1 + chosen).clone(), Resolved::Computed(chosen)))
    }
}

//! Converts elements to another type.

use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, required};
use super::signature::{Resolved, Row, Signature};
use super::{Elementwise, Inputs};
use crate::{DType, Result, TensorSpec, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cast {
    pub to: DType,
}

fn parse(given: &mut Attributes) -> Result<Cast> {
    let to = required(given.dtype("to")?, "to")?;
    let saturates = given.flag_or("saturate", true)?;
    if to.is_fp8() && !saturates {
        refuse!(InvalidGraph, "a cast to fp8 always saturates; leave out saturate");
    }
    Ok(Cast { to })
}

impl Signature for Cast {
    type Work = Elementwise;

    const ROWS: &[Row<Self>] = &[("Cast", 1..=1, parse)];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)> {
        let input = inputs.spec(0);
        let resolved =
            if input.dtype() == self.to { Resolved::Alias } else { Resolved::Computed(Elementwise::Cast) };
        Ok((TensorSpec::new(self.to, input.shape())?, resolved))
    }

    fn dtype(&self, _: &[DType], _: usize) -> DType {
        self.to
    }
}

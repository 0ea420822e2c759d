//! Operations that treat each element alone.

use serde::{Deserialize, Serialize};

use crate::{Dims, Result, TensorSpec, broadcast, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Elementwise {
    Add,
    Mul,
    Relu,
}

pub(super) fn result(inputs: &[&TensorSpec]) -> Result<TensorSpec> {
    let mut shape = Vec::new();
    for input in inputs {
        let Some(wider) = broadcast(&shape, input.shape()) else {
            refuse!(
                ShapeMismatch,
                "{} and {} do not broadcast: counted from the right, each pair of extents must be equal or hold a 1",
                Dims(&shape),
                Dims(input.shape())
            );
        };
        shape = wider;
    }
    TensorSpec::new(inputs[0].dtype(), shape)
}

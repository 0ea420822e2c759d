//! Activations that are made of several elementwise functions.

use serde::{Deserialize, Serialize};

use super::Inputs;
use super::elementwise::check_broadcasts;
use super::signature::{Resolved, Row, Signature};
use super::type_rule::{Accepts, common_dtype};
use crate::{Result, TensorSpec};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Activation {
    LeakyRelu {
        alpha: f64,
    },
    /// The slope of the negative side is a second operand.
    PRelu,
    ThresholdedRelu {
        alpha: f64,
    },
    /// This is `gamma · x` above 0, and `gamma · alpha · (exp(x / width) - 1)` below. It covers ELU, SELU and CELU.
    Exponential {
        alpha: f64,
        gamma: f64,
        width: f64,
    },
    HardSigmoid {
        alpha: f64,
        beta: f64,
    },
    HardSwish,
    Swish {
        alpha: f64,
    },
    Softplus,
    Softsign,
    Mish,
    Shrink {
        bias: f64,
        threshold: f64,
    },
}

use Activation::*;

const SELU_ALPHA: f64 = 1.673_263_242_354_377_2;
const SELU_GAMMA: f64 = 1.050_700_987_355_480_5;

impl Signature for Activation {
    type Work = Self;

    const ROWS: &[Row<Self>] = &[
        ("LeakyRelu", 1..=1, |given| Ok(LeakyRelu { alpha: given.number("alpha", 0.01)? })),
        ("PRelu", 2..=2, |_| Ok(PRelu)),
        ("ThresholdedRelu", 1..=1, |given| Ok(ThresholdedRelu { alpha: given.number("alpha", 1.0)? })),
        ("Elu", 1..=1, |given| {
            Ok(Exponential { alpha: given.number("alpha", 1.0)?, gamma: 1.0, width: 1.0 })
        }),
        ("Selu", 1..=1, |given| {
            let alpha = given.number("alpha", SELU_ALPHA)?;
            Ok(Exponential { alpha, gamma: given.number("gamma", SELU_GAMMA)?, width: 1.0 })
        }),
        ("Celu", 1..=1, |given| {
            let alpha = given.number("alpha", 1.0)?;
            Ok(Exponential { alpha, gamma: 1.0, width: alpha })
        }),
        ("HardSigmoid", 1..=1, |given| {
            Ok(HardSigmoid { alpha: given.number("alpha", 0.2)?, beta: given.number("beta", 0.5)? })
        }),
        ("HardSwish", 1..=1, |_| Ok(HardSwish)),
        ("Swish", 1..=1, |given| Ok(Swish { alpha: given.number("alpha", 1.0)? })),
        ("Softplus", 1..=1, |_| Ok(Softplus)),
        ("Softsign", 1..=1, |_| Ok(Softsign)),
        ("Mish", 1..=1, |_| Ok(Mish)),
        ("Shrink", 1..=1, |given| {
            Ok(Shrink { bias: given.number("bias", 0.0)?, threshold: given.number("lambd", 0.5)? })
        }),
    ];

    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self>)> {
        common_dtype(&inputs.dtypes(), Accepts::Floats)?;
        let x = inputs.spec(0);
        if let Some(slope) = inputs.get(1) {
            check_broadcasts("the slope", slope.spec.shape(), x.shape())?;
        }
        Ok((x.clone(), Resolved::Computed(*self)))
    }
}

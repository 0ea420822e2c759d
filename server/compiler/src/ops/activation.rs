//! Activations that are made of several elementwise functions.

use telegpu_graph::Result;
use telegpu_graph::ops::Activation;
use telegpu_graph::ops::Elementwise::{
    Abs, Exp, Expm1, Greater, Less, LessOrEqual, Log1p, Relu, Sigmoid, Tanh,
};

use super::builder::Builder;
use super::formula::{Formula, of};
use crate::ir::dataflow::Tensor;

pub fn decompose(builder: &mut Builder, activation: Activation, operands: &[Tensor]) -> Result<Tensor> {
    let has_steps = matches!(activation, Activation::ThresholdedRelu { .. } | Activation::Shrink { .. });
    let x = if has_steps { builder.rounded(operands[0]) } else { operands[0] };
    let formula = match activation {
        Activation::LeakyRelu { alpha } => of(x).with(Less, 0.0).select(of(x) * alpha, x),
        Activation::PRelu => of(x).with(Less, 0.0).select(of(x) * operands[1], x),
        Activation::ThresholdedRelu { alpha } => of(x).with(LessOrEqual, alpha).select(0.0, x),
        Activation::Exponential { alpha, gamma, width } => {
            of(x).with(Greater, 0.0).select(x, (of(x) * width.recip()).apply(Expm1) * alpha) * gamma
        }
        Activation::HardSigmoid { alpha, beta } => (of(x) * alpha + beta).clip(0.0, 1.0),
        Activation::HardSwish => of(x) * (of(x) * (1.0 / 6.0) + 0.5).clip(0.0, 1.0),
        Activation::Swish { alpha: 1.0 } => of(x) * of(x).apply(Sigmoid),
        Activation::Swish { alpha } => of(x) * (of(x) * alpha).apply(Sigmoid),
        Activation::Softplus => softplus(x),
        Activation::Softsign => of(x) / (of(x).apply(Abs) + 1.0),
        Activation::Mish => of(x) * softplus(x).apply(Tanh),
        Activation::Shrink { bias, threshold } => {
            let moved = of(x).with(Less, 0.0).select(of(x) + bias, of(x) - bias);
            of(x).apply(Abs).with(LessOrEqual, threshold).select(0.0, moved)
        }
    };
    builder.compute(formula)
}

/// The exponent is never positive, so nothing overflows.
fn softplus(x: Tensor) -> Formula {
    of(x).apply(Relu) + (-of(x).apply(Abs)).apply(Exp).apply(Log1p)
}

//! Random numbers from a counter. The element at `n` has the bits that SplitMix64 gives at its step `n`.

use std::f64::consts::TAU;

use telegpu_graph::ops::Elementwise::{BitwiseXor, Cos, Log1p, ShiftRight, Sqrt};
use telegpu_graph::ops::{Distribution, Random};
use telegpu_graph::{DType, Result, Scalar, TensorSpec};

use super::builder::Builder;
use super::formula::{Formula, of};
use crate::ir::dataflow::Tensor;

const INCREMENT: u64 = 0x9E37_79B9_7F4A_7C15;
/// Each round of the mixing has a shift, and a factor.
const ROUNDS: [(u64, u64); 3] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB), (31, 1)];

pub fn decompose(
    builder: &mut Builder,
    Random { distribution, seed }: Random,
    key: Option<Tensor>,
    result: &TensorSpec,
) -> Result<Tensor> {
    let state = state(builder, seed, key)?;
    let positions = builder.positions(result.shape())?;
    let dtype = result.dtype();
    let mut uniform = |draws: u64, draw: u64, dtype: DType| -> Result<Formula> {
        let bits = mixed(builder, (of(positions).to(DType::U64) * draws + (draw + 1)) * INCREMENT + state)?;
        // With no more digits than the type has, no number is rounded up to 1.
        let step = dtype.unit_roundoff();
        Ok(of(bits).with(ShiftRight, (64.0 + step.log2()) as u64).to(dtype.accumulator()) * step)
    };
    let formula = match distribution {
        Distribution::Uniform { low, high } => uniform(1, 0, dtype)? * (high - low) + low,
        // This is the transform of Box and Muller.
        Distribution::Normal { mean, deviation } => {
            let radius = ((-uniform(2, 0, dtype.accumulator())?).apply(Log1p) * -2.0).apply(Sqrt);
            radius * (uniform(2, 1, dtype.accumulator())? * TAU).apply(Cos) * deviation + mean
        }
    };
    builder.compute(formula.to(dtype))
}

/// Gives random u32.
pub fn words(builder: &mut Builder, key: Tensor, shape: &[u64]) -> Result<Formula> {
    let state = state(builder, 0, Some(key))?;
    let positions = builder.positions(shape)?;
    let bits = mixed(builder, (of(positions).to(DType::U64) + 1_u64) * INCREMENT + state)?;
    Ok(of(bits).with(ShiftRight, 32_u64).to(DType::U32))
}

/// Seeds and keys are mixed first, so that neighbouring ones do not give the same numbers at other positions.
fn state(builder: &mut Builder, seed: u64, key: Option<Tensor>) -> Result<Tensor> {
    let seed = builder.fill(Scalar::Unsigned(seed), &TensorSpec::new(DType::U64, [])?)?;
    let state = mixed(builder, of(seed))?;
    let Some(key) = key else { return Ok(state) };
    let key = builder.reshape(key, &[])?;
    mixed(builder, of(state) + (of(key).to(DType::U64) + 1_u64) * INCREMENT)
}

fn mixed(builder: &mut Builder, bits: Formula) -> Result<Tensor> {
    let bits = builder.compute(bits)?;
    ROUNDS.into_iter().try_fold(bits, |bits, (shift, factor)| {
        builder.compute(of(bits).with(BitwiseXor, of(bits).with(ShiftRight, shift)) * factor)
    })
}

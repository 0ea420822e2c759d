//! A product of integers is exact, or it is refused.

use anyhow::{Context, Result, ensure};
use telegpu_files::{EXACT_IN_F64, Magnitudes, StoredTensor};
use telegpu_graph::{DType, ops};

use super::operands::NAMES;

/// Refuses operands whose sums could pass the integers that `result` holds exactly.
pub fn check(operands: &[(StoredTensor, DType)], settings: &ops::Gemm, result: DType) -> Result<()> {
    let limit = match result {
        DType::I32 => i32::MAX as u128,
        DType::F64 => u128::from(EXACT_IN_F64) - 1,
        // A C of narrower floats has made this a product in its type.
        _ => result.unit_roundoff().recip() as u128,
    };
    // A C of floats may be rounded as it is added.
    let has_float_c = operands.get(2).is_some_and(|(c, dtype)| c.spec.dtype().is_float() && dtype.is_float());
    let operands = if has_float_c { &operands[..2] } else { operands };
    let summed_axis = |operand: usize| {
        let is_last = [!settings.trans_a, settings.trans_b, true][operand];
        operands[operand].0.spec.shape().len().saturating_sub(if is_last { 1 } else { 2 })
    };

    // If the types are narrow enough, no sum can pass the limit, and the values need not be read.
    let by_type = |(operand, (stored, dtype)): (usize, &(StoredTensor, DType))| {
        let largest = match dtype {
            DType::I8 => 128,
            _ => 1_u128 << (8 * stored.spec.dtype().size()),
        };
        let terms = stored.spec.shape().get(summed_axis(operand)).copied().unwrap_or(1);
        Magnitudes { largest, largest_sum: largest.saturating_mul(terms.into()) }
    };
    if bound(&Vec::from_iter(operands.iter().enumerate().map(by_type)), settings) <= limit {
        return Ok(());
    }

    let mut magnitudes = Vec::new();
    for (operand, (stored, _)) in operands.iter().enumerate() {
        magnitudes.push(stored.magnitudes(summed_axis(operand)).context(NAMES[operand])?);
    }
    let bound = bound(&magnitudes, settings);
    ensure!(
        bound <= limit,
        "the sums of these integers could reach {bound}, and {result} is exact only up to {limit}; \
         scale them down, or pass --dtype f64 to compute in floats, which may round"
    );
    Ok(())
}

/// No partial sum of the result is larger than this, in whatever order the device adds.
fn bound(operands: &[Magnitudes], settings: &ops::Gemm) -> u128 {
    let a = &operands[0];
    let b = &operands[1];
    let product = a.largest_sum.saturating_mul(b.largest).min(a.largest.saturating_mul(b.largest_sum));
    let c = operands.get(2).map_or(0, |c| c.largest);
    // A fraction makes the result a float, which may be rounded once the integers have been summed.
    let scaled = |value: u128, factor: f64| {
        value.saturating_mul(if factor.fract() == 0.0 { factor.abs() as u128 } else { 1 })
    };
    scaled(product, settings.alpha).saturating_add(scaled(c, settings.beta))
}

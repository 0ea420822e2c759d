//! Changing an operand's type, never in silence.

use anyhow::{Result, bail};
use telegpu_graph::{DType, HostTensor};

/// The narrowest type that holds every value of both, as NumPy promotes.
pub fn promote(left: DType, right: DType) -> DType {
    match (left, right) {
        _ if left == right => left,
        (DType::F64, _) | (_, DType::F64) => DType::F64,
        _ => DType::F32,
    }
}

/// Rounds to nearest even, but refuses to turn a number into infinity.
pub fn cast(name: &str, tensor: &HostTensor, dtype: DType) -> Result<HostTensor> {
    let converted = tensor.cast(dtype)?;
    if promote(tensor.dtype(), dtype) != dtype {
        let mut pairs = tensor.iter_f64().zip(converted.iter_f64());
        if let Some((value, _)) = pairs.find(|(before, after)| before.is_finite() && after.is_infinite()) {
            bail!("{name} holds {value:e}, which is too large for {dtype}; scale it, or use a wider type");
        }
    }
    Ok(converted)
}

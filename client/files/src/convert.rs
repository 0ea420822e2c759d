//! Converting a file's values to the type that is computed in.

use parking_lot::Mutex;
use telegpu_graph::{DType, HostTensor, Reason, Result, Scalar};

/// f64 holds every integer up to this one.
pub const EXACT_IN_F64: u64 = 1 << f64::MANTISSA_DIGITS;

/// What a conversion may round. No conversion lets a value overflow.
#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    /// The user named the type on the command line.
    Any,
    /// An integer must keep its value.
    OnlyFloats,
}

pub fn convert(values: &HostTensor, dtype: DType, rounding: Rounding) -> Result<HostTensor> {
    let conversion = Conversion::new(dtype, rounding);
    let converted = conversion.apply(values)?;
    conversion.finish()?;
    Ok(converted)
}

/// The conversion of one tensor, which may come in pieces.
pub struct Conversion {
    dtype: DType,
    rounding: Rounding,
    /// This is the largest finite magnitude among the floats that were converted so far.
    largest: Mutex<f64>,
}

impl Conversion {
    pub fn new(dtype: DType, rounding: Rounding) -> Self {
        Self { dtype, rounding, largest: Mutex::new(0.0) }
    }

    pub fn apply(&self, piece: &HostTensor) -> Result<HostTensor> {
        let converted = piece.convert(self.dtype)?;
        if self.dtype == piece.dtype() || !self.dtype.is_float() {
            return Ok(converted);
        }
        if piece.dtype().is_float() {
            let in_piece =
                piece.iter_f64().map(f64::abs).filter(|value| value.is_finite()).fold(0.0, f64::max);
            let mut largest = self.largest.lock();
            *largest = largest.max(in_piece);
        } else if self.rounding == Rounding::OnlyFloats {
            check_integers(piece, &converted)?;
        }
        Ok(converted)
    }

    /// Refuses a tensor whose largest value underflows. A value that vanishes beside far larger ones is ordinary
    /// rounding.
    pub fn finish(&self) -> Result<()> {
        let dtype = self.dtype;
        let largest = *self.largest.lock();
        let rounded = HostTensor::new([], [largest])?.cast(dtype)?.at(0).to::<f64>();
        if largest < 1.0 && (largest - rounded).abs() > largest * dtype.unit_roundoff() {
            return Err(Reason::InvalidTensor.error(format!(
                "{dtype} cannot hold values as small as {largest:e}; scale them, or use a wider type"
            )));
        }
        Ok(())
    }
}

fn check_integers(values: &HostTensor, converted: &HostTensor) -> Result<()> {
    for (before, after) in values.scalars().filter_map(Scalar::whole).zip(converted.iter_f64()) {
        if before != after as i128 {
            return Err(Reason::InvalidTensor.error(format!(
                "{} would round the integer {before}; if that is acceptable, save the values as floats",
                converted.dtype()
            )));
        }
    }
    Ok(())
}

//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Quoted, refuse};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DType {
    F64,
    F32,
    F16,
    BF16,
}

/// Evaluates `$body` with `$T` standing for the [`Element`] of a [`DType`].
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::DType::F64 => {
                type $T = f64;
                $body
            }
            $crate::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::DType::F16 => {
                type $T = $crate::f16;
                $body
            }
            $crate::DType::BF16 => {
                type $T = $crate::bf16;
                $body
            }
        }
    };
}

impl DType {
    pub const FLOATS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

    /// Bytes in one element.
    pub fn size(self) -> usize {
        with_element!(self, T => size_of::<T>())
    }

    pub fn name(self) -> &'static str {
        match self {
            DType::F64 => "f64",
            DType::F32 => "f32",
            DType::F16 => "f16",
            DType::BF16 => "bf16",
        }
    }

    /// The type in which sums are kept and scalars are read.
    pub fn accumulator(self) -> DType {
        if self == DType::F64 { DType::F64 } else { DType::F32 }
    }

    /// The largest relative error of rounding one value to this type.
    pub fn unit_roundoff(self) -> f64 {
        let significand_bits = match self {
            DType::F64 => f64::MANTISSA_DIGITS,
            DType::F32 => f32::MANTISSA_DIGITS,
            DType::F16 => f16::MANTISSA_DIGITS,
            DType::BF16 => bf16::MANTISSA_DIGITS,
        };
        0.5_f64.powi(significand_bits as i32)
    }

    /// How far an element of a GEMM's result may lie from the exact one, as a share of
    /// `|alpha|·Σ|a·b| + |beta·c|`.
    pub fn gemm_tolerance(self, k: u64) -> f64 {
        2.0 * self.unit_roundoff() + (4.0 + 2.0 * (k as f64).sqrt()) * self.accumulator().unit_roundoff()
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    /// Takes the short names, and those that NumPy and PyTorch use.
    fn from_str(name: &str) -> Result<Self, Error> {
        Ok(match name.to_ascii_lowercase().as_str() {
            "f64" | "float64" => DType::F64,
            "f32" | "float32" => DType::F32,
            "f16" | "float16" => DType::F16,
            "bf16" | "bfloat16" => DType::BF16,
            _ => refuse!(InvalidTensor, "{} is not a type; use f64, f32, f16 or bf16", Quoted(name)),
        })
    }
}

/// A Rust type that a tensor can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    const DTYPE: DType;

    fn to_f64(self) -> f64;

    /// Rounds to nearest, ties to even.
    fn from_f64(value: f64) -> Self;
}

macro_rules! element {
    ($type:ty, $dtype:ident, $round:expr) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn to_f64(self) -> f64 {
                self.into()
            }

            #[inline]
            fn from_f64(value: f64) -> Self {
                $round(value)
            }
        }
    };
}

element!(f64, F64, std::convert::identity);
element!(f32, F32, |value| value as f32);
element!(f16, F16, |value| f16::from_f32(round_to_odd(value)));
element!(bf16, BF16, |value| bf16::from_f32(round_to_odd(value)));

/// Narrows to f32 so that a second rounding gives what a single one would.
/// `half`'s own `from_f64` drops low bits first, and so misrounds values just past a tie.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let bits = nearest.to_bits();
    if !nearest.is_finite() || f64::from(nearest) == value || bits & 1 == 1 {
        nearest
    } else if f64::from(nearest).abs() < value.abs() {
        f32::from_bits(bits + 1)
    } else {
        f32::from_bits(bits - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bits<T: Element>(value: f64) -> u16 {
        bytemuck::cast(T::from_f64(value))
    }

    #[test]
    fn conversions_round_to_nearest_even() {
        assert_eq!(bits::<bf16>(0.01), 0x3C24);
        assert_eq!(bits::<f16>(2049.0), 0x6800);
        assert_eq!(bits::<f16>(2051.0), 0x6802);
    }

    #[test]
    fn a_value_beside_a_tie_is_rounded_once() {
        let nudge = 2_f64.powi(-40);
        assert_eq!(bits::<f16>(2049.0 + nudge), 0x6801);
        assert_eq!(bits::<f16>(-2051.0 + nudge), 0xE801);
        assert_eq!(bits::<bf16>(257.0 + nudge), 0x4381);
    }
}

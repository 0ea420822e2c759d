//! The Rust types that tensors hold, and conversions between them.

use bytemuck::{Pod, Zeroable};
use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::DType;

/// A Rust type that a tensor can hold.
pub trait Element: Pod + Send + Sync {
    /// The type of a tensor with such elements.
    const DTYPE: DType;

    /// Converts exactly, except for an integer past 2⁵³.
    fn to_f64(self) -> f64;

    /// Floats round to nearest even, and fp8 saturates. Integers truncate and saturate, and NaN gives 0.
    fn from_f64(value: f64) -> Self;

    /// Converts to a whole number, rounding towards zero.
    fn to_i64(self) -> i64 {
        self.to_f64() as i64
    }

    /// Narrower integers wrap around.
    fn from_i64(value: i64) -> Self {
        Self::from_f64(value as f64)
    }

    /// Other integers wrap around.
    fn from_u64(value: u64) -> Self {
        Self::from_f64(value as f64)
    }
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
            $crate::DType::F8E4M3 => {
                type $T = $crate::F8E4M3;
                $body
            }
            $crate::DType::F8E5M2 => {
                type $T = $crate::F8E5M2;
                $body
            }
            $crate::DType::I8 => {
                type $T = i8;
                $body
            }
            $crate::DType::I32 => {
                type $T = i32;
                $body
            }
            $crate::DType::I64 => {
                type $T = i64;
                $body
            }
            $crate::DType::I16 => {
                type $T = i16;
                $body
            }
            $crate::DType::U8 => {
                type $T = u8;
                $body
            }
            $crate::DType::U16 => {
                type $T = u16;
                $body
            }
            $crate::DType::U32 => {
                type $T = u32;
                $body
            }
            $crate::DType::U64 => {
                type $T = u64;
                $body
            }
            $crate::DType::Bool => {
                type $T = $crate::Bool;
                $body
            }
            #[allow(unreachable_patterns, reason = "other crates see the enum as open")]
            _ => unreachable!("this macro lists every type"),
        }
    };
}

/// A boolean in a byte. Any byte but 0 is true.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(pub u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

macro_rules! element {
    ($type:ty, $dtype:ident, $widen:expr, $round:expr $(, $more:item)*) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn to_f64(self) -> f64 {
                $widen(self)
            }

            #[inline]
            fn from_f64(value: f64) -> Self {
                $round(value)
            }

            $(#[inline] $more)*
        }
    };
}

macro_rules! integer {
    ($($type:ty, $dtype:ident;)*) => {$(
        element!($type, $dtype, |value| value as f64, |value| value as $type,
            fn to_i64(self) -> i64 { self as i64 },
            fn from_i64(value: i64) -> Self { value as $type },
            fn from_u64(value: u64) -> Self { value as $type });
    )*};
}

element!(f64, F64, std::convert::identity, std::convert::identity);
element!(f32, F32, f64::from, |value| value as f32);
element!(f16, F16, f64::from, |value| f16::from_f32(round_to_odd(value)));
element!(bf16, BF16, f64::from, |value| bf16::from_f32(round_to_odd(value)));
element!(F8E4M3, F8E4M3, |value| F8E4M3::to_f64(&value), F8E4M3::from_f64);
// An f8e5m2 is widened as the upper byte of an f16, because float8's own widening turns infinity into a number.
element!(
    F8E5M2,
    F8E5M2,
    |value: F8E5M2| f16::from_bits(u16::from(value.to_bits()) << 8).into(),
    F8E5M2::from_f64
);
element!(Bool, Bool, |value: Bool| f64::from(value.0 != 0), |value| Bool::from(value != 0.0));
integer!(i8, I8; i16, I16; i32, I32; i64, I64; u8, U8; u16, U16; u32, U32; u64, U64;);

/// One value of any type, held exactly.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scalar {
    /// The value of a floating-point element.
    Float(f64),
    /// The value of a boolean, or of an integer that is no u64.
    Int(i64),
    /// The value of a u64.
    Unsigned(u64),
}

impl Scalar {
    /// Takes an element's value without loss.
    #[inline]
    pub fn of<T: Element>(value: T) -> Self {
        match T::DTYPE {
            DType::U64 => Scalar::Unsigned(value.to_i64() as u64),
            dtype if dtype.is_float() => Scalar::Float(value.to_f64()),
            _ => Scalar::Int(value.to_i64()),
        }
    }

    /// Returns the number, if it is a whole one.
    pub fn whole(self) -> Option<i128> {
        match self {
            Scalar::Float(value) => (value.fract() == 0.0).then_some(value as i128),
            Scalar::Int(value) => Some(value.into()),
            Scalar::Unsigned(value) => Some(value.into()),
        }
    }

    /// Returns the lowest value of a type that has an order, which for floats is minus infinity.
    pub fn lowest(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Scalar::Int(0),
            _ => with_element!(dtype, T => Self::of(T::from_f64(f64::NEG_INFINITY))),
        }
    }

    /// Returns the highest value in the same way.
    pub fn highest(dtype: DType) -> Self {
        with_element!(dtype, T => Self::of(T::from_f64(f64::INFINITY)))
    }

    /// Converts the value, as ONNX's `Cast` does.
    pub fn to<T: Element>(self) -> T {
        match self {
            Scalar::Float(value) => T::from_f64(value),
            Scalar::Int(value) => T::from_i64(value),
            Scalar::Unsigned(value) => T::from_u64(value),
        }
    }
}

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
    fn each_type_has_the_size_of_its_element() {
        for dtype in DType::ALL {
            assert_eq!(dtype.size(), with_element!(dtype, T => size_of::<T>()), "{dtype}");
        }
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

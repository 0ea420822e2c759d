//! Element types.

use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::{Error, Quoted, refuse};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// IEEE 754 binary64.
    F64,
    /// IEEE 754 binary32.
    F32,
    /// IEEE 754 binary16.
    F16,
    /// The upper half of a binary32.
    BF16,
    /// This is ONNX's FLOAT8E4M3FN, which has 4 bits of exponent and no infinity.
    F8E4M3,
    /// The upper half of a binary16.
    F8E5M2,
    /// A signed integer of 8 bits.
    I8,
    /// A signed integer of 32 bits.
    I32,
    /// A signed integer of 64 bits.
    I64,
    /// One byte, of which any but 0 is true.
    Bool,
    /// A signed integer of 16 bits.
    I16,
    /// An unsigned integer of 8 bits.
    U8,
    /// An unsigned integer of 16 bits.
    U16,
    /// An unsigned integer of 32 bits.
    U32,
    /// An unsigned integer of 64 bits.
    U64,
}

/// The type in which elementwise work on a [`DType`] is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Domain {
    /// Floats of up to 32 bits are computed in f32.
    F32,
    /// f64 is computed as it is.
    F64,
    /// Integers that an i64 holds are computed in that.
    Int,
    /// u64 is computed as it is.
    U64,
}

impl DType {
    /// The types that every operation on floats takes. fp8 is only for GEMM, casts and moving data.
    pub const FLOATS: [DType; 4] = [DType::F64, DType::F32, DType::F16, DType::BF16];

    /// Every type that this version knows.
    pub const ALL: [DType; 15] = {
        use DType::*;
        [F64, F32, F16, BF16, F8E4M3, F8E5M2, I8, I16, I32, I64, U8, U16, U32, U64, Bool]
    };

    /// Finds a type by its number in ONNX's `TensorProto.DataType`.
    pub fn from_onnx(number: i64) -> Option<Self> {
        const NUMBERS: [i64; DType::ALL.len()] = [11, 1, 10, 16, 17, 19, 3, 5, 6, 7, 2, 4, 12, 13, 9];
        NUMBERS.iter().position(|&known| known == number).map(|index| Self::ALL[index])
    }

    /// Says whether it is a floating-point type, of any width.
    #[inline]
    pub fn is_float(self) -> bool {
        !self.is_integer() && self != DType::Bool
    }

    /// Says whether it is an integer type. `Bool` is not one.
    #[inline]
    pub fn is_integer(self) -> bool {
        matches!(self, DType::I8 | DType::I16 | DType::I32 | DType::I64) || self.is_unsigned()
    }

    /// Says whether it is an integer type without negative numbers.
    #[inline]
    pub fn is_unsigned(self) -> bool {
        matches!(self, DType::U8 | DType::U16 | DType::U32 | DType::U64)
    }

    /// Says whether it is f16 or bf16.
    #[inline]
    pub fn is_half(self) -> bool {
        matches!(self, DType::F16 | DType::BF16)
    }

    /// Says whether it is a floating-point type of 8 bits.
    #[inline]
    pub fn is_fp8(self) -> bool {
        matches!(self, DType::F8E4M3 | DType::F8E5M2)
    }

    /// Returns the kind of number in which its arithmetic is done.
    #[inline]
    pub fn domain(self) -> Domain {
        match self {
            DType::F64 => Domain::F64,
            DType::U64 => Domain::U64,
            _ if self.is_integer() => Domain::Int,
            _ => Domain::F32,
        }
    }

    /// Returns the size of one element in bytes.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            DType::F64 | DType::I64 | DType::U64 => 8,
            DType::F32 | DType::I32 | DType::U32 => 4,
            DType::F16 | DType::BF16 | DType::I16 | DType::U16 => 2,
            DType::F8E4M3 | DType::F8E5M2 | DType::I8 | DType::U8 | DType::Bool => 1,
        }
    }

    /// Returns the name that graph files and messages use, such as `f32`.
    pub fn name(self) -> &'static str {
        match self {
            DType::F64 => "f64",
            DType::F32 => "f32",
            DType::F16 => "f16",
            DType::BF16 => "bf16",
            DType::F8E4M3 => "f8e4m3",
            DType::F8E5M2 => "f8e5m2",
            DType::I8 => "i8",
            DType::I32 => "i32",
            DType::I64 => "i64",
            DType::I16 => "i16",
            DType::U8 => "u8",
            DType::U16 => "u16",
            DType::U32 => "u32",
            DType::U64 => "u64",
            DType::Bool => "bool",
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
            DType::F8E4M3 => 4,
            DType::F8E5M2 => 3,
            _ => return 0.0,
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
            "f8e4m3" | "fp8" | "float8_e4m3fn" => DType::F8E4M3,
            "f8e5m2" | "float8_e5m2" => DType::F8E5M2,
            "i8" | "int8" => DType::I8,
            "i32" | "int32" => DType::I32,
            "i64" | "int64" => DType::I64,
            "i16" | "int16" => DType::I16,
            "u8" | "uint8" => DType::U8,
            "u16" | "uint16" => DType::U16,
            "u32" | "uint32" => DType::U32,
            "u64" | "uint64" => DType::U64,
            "bool" => DType::Bool,
            _ => refuse!(
                InvalidTensor,
                "{} is not a type; use one of {}",
                Quoted(name),
                DType::ALL.map(DType::name).join(", ")
            ),
        })
    }
}

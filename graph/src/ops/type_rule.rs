//! The rule for element types that most operations share.

use crate::{DType, Result, refuse};

/// The element types that an operation takes.
#[derive(Clone, Copy)]
pub(super) enum Accepts {
    Floats,
    Integers,
    Numbers,
    Booleans,
    NumbersOrBooleans,
    Anything,
}

/// Returns the type that all inputs have, and refuses a mix of types or one that is not accepted.
pub(super) fn common_dtype(inputs: &[DType], accepts: Accepts) -> Result<DType> {
    let dtype = inputs[0];
    if let Some(other) = inputs.iter().find(|&&other| other != dtype) {
        refuse!(TypeMismatch, "the operands are {dtype} and {other}; convert them to one type");
    }
    let is_float = DType::FLOATS.contains(&dtype);
    let (fits, wanted) = match accepts {
        Accepts::Floats => (is_float, "f64, f32, f16 or bf16"),
        Accepts::Integers => (dtype.is_integer(), "an integer"),
        Accepts::Numbers => (is_float || dtype.is_integer(), "an integer, f64, f32, f16 or bf16"),
        Accepts::Booleans => (dtype == DType::Bool, "bool"),
        Accepts::NumbersOrBooleans => (!dtype.is_fp8(), "any type but fp8"),
        Accepts::Anything => (true, ""),
    };
    if !fits {
        refuse!(TypeMismatch, "an operand is {dtype}, where {wanted} is needed; cast it");
    }
    Ok(dtype)
}

pub(super) fn check_indices(dtype: DType) -> Result<()> {
    if ![DType::I32, DType::I64].contains(&dtype) {
        refuse!(TypeMismatch, "the indices are {dtype}; make them i32 or i64");
    }
    Ok(())
}

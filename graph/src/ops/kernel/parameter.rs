//! The parameters that a compiled kernel declares, and the arguments that a launch passes for them.

use serde::{Deserialize, Serialize};

use crate::DType;

/// A kernel that a worker has loaded.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Linked {
    pub id: u64,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// The parameter's type, as the kernel's code spells it.
    pub name: String,
    pub kind: ParameterKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ParameterKind {
    /// `to` is empty for a pointer that may point at anything, such as `void*` or `float4*`.
    Pointer {
        to: Vec<DType>,
        is_const: bool,
    },
    Integer {
        least: i128,
        most: i128,
    },
    /// PTX does not tell pointers from 64-bit integers.
    Word,
    F32,
    F64,
    /// A graph cannot pass this type, which may be a struct.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LaunchArgument {
    Operand(usize),
    Result,
    /// A number, of which the parameter takes as many low bytes as it has.
    Bits(u64),
}

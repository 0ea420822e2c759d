//! The operations: their names, attributes and shape rules.
//!
//! Each family of operations is one file, which lists its members in `ROWS` and implements their `Signature`. Once its
//! inputs' shapes are known, an operation resolves to a [`Primitive`], which the compiler's file for that family decomposes.

mod attention;
mod attributes;
mod bounds;
mod cast;
mod catalogue;
mod cost;
mod elementwise;
mod gemm;
mod generator;
mod inputs;
mod kernel;
mod mask;
mod movement;
mod op;
mod overflow;
mod primitive;
mod reduction;
mod signature;
mod sorting;
mod state;
mod type_rule;

pub use attention::{Attention, AttentionShape, Packing};
pub use bounds::Region;
pub use cast::Cast;
pub use cost::Cost;
pub use elementwise::Elementwise;
pub use gemm::{Gemm, GemmShape};
pub use generator::{Generator, Sequence};
pub use kernel::{
    Kernel, KernelCode, KernelLaunch, Language, LaunchArgument, Linked, Parameter, ParameterKind,
};
pub use mask::CheckMask;
pub use movement::{Move, Movement};
pub use op::Op;
pub use overflow::CheckOverflow;
pub use primitive::Primitive;
pub use reduction::{Reduction, ReductionKind, ReductionOp};
pub use signature::Role;
pub use sorting::{Sorting, SortingOp};
pub use state::{StateChange, StateOp};

pub(crate) use attributes::attribute_letters;
pub(crate) use inputs::Inputs;

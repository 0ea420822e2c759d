//! The operations: their names, attributes and shape rules.
//!
//! Each family of operations is one file, which lists its members in `ROWS` and implements their `Signature`. Once its
//! inputs' shapes are known, an operation resolves to a [`Primitive`], which the compiler's file for that family decomposes.

mod activation;
mod arrangement;
mod attention;
mod attention_gradient;
mod attributes;
mod bounds;
mod cast;
mod catalogue;
mod choice;
mod convolution;
mod cost;
mod einsum;
mod elementwise;
mod gemm;
mod generator;
mod grid_sample;
mod inputs;
mod kernel;
mod mask;
mod movement;
mod normalization;
mod op;
mod overflow;
mod pooling;
mod primitive;
mod quantization;
mod random;
mod recurrent;
mod reduction;
mod resize;
mod rotary;
mod scatter;
mod selection;
mod signature;
mod sliding;
mod sorting;
mod state;
mod strided;
mod strides;
mod type_rule;

pub use activation::Activation;
pub use arrangement::{Arrangement, ArrangementOp, Blocks, PadMode};
pub use attention::{Attention, AttentionShape, Packing};
pub use attention_gradient::AttentionGradient;
pub use bounds::Region;
pub use cast::Cast;
pub use choice::Choice;
pub use convolution::{Convolution, ConvolutionOp, Direction};
pub use cost::Cost;
pub use einsum::{Contraction, Einsum, Label};
pub use elementwise::Elementwise;
pub use gemm::{Gemm, GemmShape};
pub use generator::{Generator, Sequence};
pub use grid_sample::{GridSample, Outside};
pub use kernel::{
    Kernel, KernelCode, KernelLaunch, Language, LaunchArgument, Linked, Parameter, ParameterKind,
};
pub use mask::CheckMask;
pub use movement::{Move, Movement};
pub use normalization::Normalization;
pub use op::Op;
pub use overflow::CheckOverflow;
pub use pooling::{Pool, PoolKind, PoolOp};
pub use primitive::Primitive;
pub use quantization::{Granularity, Quantization, QuantizationOp};
pub use random::{Distribution, Random, RandomOp};
pub use recurrent::{Cell, Recurrent, RecurrentOp};
pub use reduction::{Reduction, ReductionKind, ReductionOp};
pub use resize::{Interpolation, Resize, ResizeOp, ResizedAxis, Rounding};
pub use rotary::Rotary;
pub use scatter::{Combination, Scatter, ScatterOp};
pub use selection::{Selection, SelectionOp};
pub use signature::Role;
pub use sliding::{Slide, Sliding};
pub use sorting::{Sorting, SortingOp};
pub use state::{StateChange, StateOp};
pub use strided::StridedOp;
pub use strides::{Strided, Strides};

pub(crate) use attributes::attribute_letters;
pub(crate) use inputs::Inputs;

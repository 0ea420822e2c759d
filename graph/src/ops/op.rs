//! A node's operation, which hands each question on to the file of its family.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use super::attributes::Attributes;
use super::signature::{Resolved, Signature};
use super::{
    Activation, ArrangementOp, Attention, AttentionGradient, Cast, CheckMask, CheckOverflow, Choice,
    ConvolutionOp, Einsum, Elementwise, Gemm, Generator, GridSample, Inputs, Kernel, Movement, Normalization,
    PoolOp, Primitive, QuantizationOp, RandomOp, RecurrentOp, ReductionOp, ResizeOp, Role, Rotary, ScatterOp,
    SelectionOp, SortingOp, StateOp, StridedOp,
};
use crate::{DType, Known, Part, Result, TensorSpec};

/// An operation's own spelling of its name, the number of its inputs, and what its attributes make of it.
pub(super) type Parsed = (&'static str, RangeInclusive<usize>, Result<Op>);

/// Each line has a family, and the primitive that its work becomes.
macro_rules! families {
    ($($variant:ident($family:ty) => $primitive:expr,)*) => {
        /// An operation means what the ONNX operator of its name means, with NumPy's broadcasting.
        #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
        pub enum Op {
            $($variant($family),)*
        }

        impl Op {
            pub(super) fn names_in_rows() -> impl Iterator<Item = &'static str> {
                std::iter::empty()$(.chain(<$family>::ROWS.iter().map(|row| row.0)))*
            }

            pub(super) fn from_row(name: &str, given: &mut Attributes) -> Option<Parsed> {
                None$(.or_else(|| parse(name, given, Op::$variant)))*
            }

            /// Checks the inputs, and returns the spec of a result with the primitive that computes it.
            pub(crate) fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Primitive)> {
                match self { $(Op::$variant(op) => resolve(op, inputs, $primitive),)* }
            }

            /// Infers the type of one result from those of the inputs that are given, before any shape is known.
            pub fn dtype(&self, inputs: &[DType], result: usize) -> DType {
                match self { $(Op::$variant(op) => Signature::dtype(op, inputs, result),)* }
            }

            pub fn role(&self, position: usize) -> Role {
                match self { $(Op::$variant(op) => op.role(position),)* }
            }

            /// Says how many results a node may name in its `outputs`. An operation with one result has no such list.
            pub fn named_results(&self) -> Option<RangeInclusive<usize>> {
                match self { $(Op::$variant(op) => op.named_results(),)* }
            }

            /// Returns the positions of the inputs that the operation overwrites.
            pub fn written_inputs(&self) -> &[usize] {
                match self { $(Op::$variant(op) => op.written_inputs(),)* }
            }

            /// Whether the operation can fail a launch on the device.
            pub fn can_fail(&self) -> bool {
                match self { $(Op::$variant(op) => op.can_fail(),)* }
            }
        }
    };
}

families! {
    Gemm(Gemm) => Primitive::Gemm,
    Elementwise(Elementwise) => Primitive::Map,
    Cast(Cast) => Primitive::Map,
    Reduction(ReductionOp) => Primitive::Reduction,
    Sorting(SortingOp) => Primitive::Sorting,
    Attention(Attention) => Primitive::Attention,
    AttentionGradient(AttentionGradient) => Primitive::Attention,
    Movement(Movement) => Primitive::Move,
    Strided(StridedOp) => |primitive| primitive,
    Activation(Activation) => Primitive::Activation,
    Convolution(Box<ConvolutionOp>) => Primitive::Convolution,
    Pool(PoolOp) => Primitive::Pool,
    Normalization(Normalization) => Primitive::Normalization,
    Resize(Box<ResizeOp>) => Primitive::Resize,
    GridSample(GridSample) => Primitive::GridSample,
    Arrangement(ArrangementOp) => Primitive::Arrangement,
    Scatter(ScatterOp) => Primitive::Scatter,
    Einsum(Einsum) => Primitive::Contraction,
    Quantization(QuantizationOp) => Primitive::Quantization,
    Recurrent(Box<RecurrentOp>) => Primitive::Recurrent,
    Random(RandomOp) => Primitive::Random,
    Rotary(Rotary) => Primitive::Rotary,
    Selection(SelectionOp) => Primitive::Selection,
    Choice(Choice) => Primitive::Choice,
    Generator(Generator) => Primitive::Sequence,
    CheckOverflow(CheckOverflow) => |rows| Primitive::CheckOverflow { rows },
    CheckMask(CheckMask) => |()| Primitive::CheckMask,
    State(StateOp) => Primitive::State,
    Kernel(Box<Kernel>) => Primitive::Kernel,
}

impl Op {
    /// Applies the shape rule to inputs that belong to no graph.
    pub fn result_spec(&self, inputs: &[Option<Known>], part: Part) -> Result<TensorSpec> {
        self.resolve_alone(inputs, part).map(|(spec, _)| spec)
    }

    /// Also gives the primitive that computes the result.
    pub fn resolve_alone(&self, inputs: &[Option<Known>], part: Part) -> Result<(TensorSpec, Primitive)> {
        let values = Vec::from_iter(inputs.iter().flatten().cloned());
        let mut numbers = 0..;
        let ids = Vec::from_iter(inputs.iter().map(|input| input.as_ref().and_then(|_| numbers.next())));
        self.resolve(&Inputs { values: &values, ids: &ids, part })
    }

    /// Whether the host computes a result of this type from small operands that it knows.
    pub(crate) fn can_be_folded(&self, dtype: DType) -> bool {
        match self {
            Op::Reduction(op) => op.kind().can_be_folded() && dtype.is_integer(),
            Op::Generator(_) | Op::Movement(_) | Op::Elementwise(_) | Op::Cast(_) | Op::Choice(_) => true,
            _ => false,
        }
    }
}

fn parse<F: Signature>(name: &str, given: &mut Attributes, wrap: fn(F) -> Op) -> Option<Parsed> {
    let (name, arity, parse) = F::ROWS.iter().find(|row| row.0.eq_ignore_ascii_case(name))?;
    Some((name, arity.clone(), parse(given).map(wrap)))
}

fn resolve<F: Signature>(
    op: &F,
    inputs: &Inputs,
    wrap: fn(F::Work) -> Primitive,
) -> Result<(TensorSpec, Primitive)> {
    let (spec, resolved) = op.resolve(inputs)?;
    let primitive = match resolved {
        Resolved::Alias => Primitive::Alias,
        Resolved::Literal(value) => Primitive::Literal(value),
        Resolved::Fill(number) => Primitive::Fill(number),
        Resolved::Computed(work) => wrap(work),
    };
    Ok((spec, primitive))
}

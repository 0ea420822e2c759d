//! What each family of operations declares about its members. Checks and passes ask this, and keep no lists of names.

use std::ops::RangeInclusive;

use super::Inputs;
use super::attributes::Attributes;
use crate::{DType, HostTensor, Result, Scalar, TensorSpec};

/// A row has an operation's name, the number of its inputs, and the parser of its attributes.
pub(super) type Row<T> = (&'static str, RangeInclusive<usize>, fn(&mut Attributes) -> Result<T>);

/// The end of a row's range, for an operation that takes any number of inputs.
pub(super) const MANY: usize = usize::MAX;

/// What an operation needs of one of its inputs.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The operation reads the input's elements when it runs.
    Data,
    /// The input's elements decide a shape, so they must be known before the launch.
    Value,
    Shape,
}

/// What an operation comes to, once its inputs' shapes are known.
pub(super) enum Resolved<T> {
    /// The result is the first operand's bytes, perhaps under another shape.
    Alias,
    Literal(HostTensor),
    /// Every element of the result has this value.
    Fill(Scalar),
    Computed(T),
}

pub(super) trait Signature: Sized + 'static {
    /// What the family's decomposition needs to know.
    type Work;

    const ROWS: &[Row<Self>];

    /// Checks the inputs, and returns the spec of the result that they ask about, with how it is computed.
    fn resolve(&self, inputs: &Inputs) -> Result<(TensorSpec, Resolved<Self::Work>)>;

    /// Infers a result's type before any shape is known. Only `resolve` refuses inputs that do not fit.
    fn dtype(&self, inputs: &[DType], _result: usize) -> DType {
        inputs.first().copied().unwrap_or(DType::F32)
    }

    fn role(&self, _position: usize) -> Role {
        Role::Data
    }

    /// Says how many results a node may name in its `outputs`. An operation with one result has no such list.
    fn named_results(&self) -> Option<RangeInclusive<usize>> {
        None
    }

    /// Returns the positions of the inputs that the operation overwrites.
    fn written_inputs(&self) -> &[usize] {
        &[]
    }

    /// Whether the operation can fail a launch on the device.
    fn can_fail(&self) -> bool {
        false
    }
}

//! A finished plan: its tasks, their order, and the memory that they need.

use std::sync::Arc;

use telegpu_graph::{Error, Reason, TensorSpec, ValueId};

use super::Step;

/// The most branches that run side by side. Each needs a workspace and scratch of its own.
pub const LANES: usize = 8;

/// Bytes of the buffer in which a launch reports a bad index: the check's number plus 1, and the index.
pub const STATUS_BYTES: u64 = 16;

/// Every byte of every output is written.
#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// They run one after another, and there is at least one.
    pub segments: Vec<Arc<Segment>>,
    pub outputs: Vec<TensorSpec>,
    /// For each output, the donated input whose buffer it takes over, if any.
    pub donors: Vec<Option<usize>>,
    /// The size of each scratch buffer. With `checks`, the last one is the status.
    pub scratch_bytes: Vec<u64>,
    /// Alpha and beta of each GEMM in turn. Other values may be bound, if the same ones are 0 and 1.
    pub scalars: Vec<f64>,
    /// For each step that can fail a launch: its node's name, and what it checks.
    pub checks: Vec<(String, Check)>,
    /// Whether a convolution takes a slower way, because the back end has no step for it.
    pub lacks_a_library: bool,
}

/// Tasks that a back end compiles, loads and captures together. All segments of a plan share its buffers.
#[derive(Clone, Debug, Default)]
pub struct Segment {
    /// In an order in which they can run one after another.
    pub tasks: Vec<Task>,
    /// This many tasks come first and compute constants. An instance runs them once.
    pub setup: usize,
}

#[derive(Clone, Debug)]
pub struct Task {
    pub step: Step,
    /// The nodes whose work it does.
    pub origins: Vec<ValueId>,
    /// The earlier tasks of its segment that it must wait for, setup aside.
    pub after: Vec<usize>,
    /// The tasks of one lane never overlap, so they can share a workspace.
    pub lane: usize,
}

/// What a step that can fail a launch looks for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Check {
    /// An index outside an axis of this extent.
    Index {
        extent: u64,
    },
    /// A packed sequence is longer than this, or its length is negative.
    Length {
        most: u64,
    },
    /// The lengths of packed sequences add up to more than there are positions.
    TotalLength {
        positions: u64,
    },
    /// A sequence of a recurrent layer is longer than this, or its length is negative.
    Steps {
        most: u64,
    },
    Overflow,
    /// A mask holds another value than 0 and 1.
    Mask,
    /// The flag of a graph that spares its state is set when the launch starts.
    Flag,
}

impl Check {
    /// Returns the launch's error, given the index that the device reported.
    pub fn error(self, index: i64) -> Error {
        match self {
            Check::Index { extent } => Error::index_out_of_range(index, extent),
            Check::Length { most } => Reason::IndexOutOfRange.error(format!(
                "a sequence has the length {index}; each must be from 0 to {most}, as max_length and the number of positions allow"
            )),
            Check::TotalLength { positions } => Reason::IndexOutOfRange.error(format!(
                "the lengths add up to {index}, and there are {positions} positions; pack fewer sequences"
            )),
            Check::Steps { most } => Reason::IndexOutOfRange.error(format!(
                "a sequence has the length {index}, and the input has {most} steps; each must be from 0 to {most}"
            )),
            Check::Mask => Reason::InvalidRequest.error("the mask holds other values than 0 and 1; send 1 for a token and 0 for padding"),
            Check::Flag => Reason::Cancelled.error("the flag is true, so the launch was skipped; give it a flag that is false"),
            Check::Overflow => Reason::Overflow.error(
                "a value is outside the range of f16, which loses inputs below 4e-6 and overflows past 65504; run the model in bf16 or f32",
            ),
        }
    }
}

impl Plan {
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.segments.iter().flat_map(|segment| &segment.tasks)
    }

    /// Whether an instance of one could be changed into an instance of the other.
    pub fn has_topology_of(&self, other: &Self) -> bool {
        self.segments.len() == other.segments.len()
            && self.segments.iter().zip(&other.segments).all(|(own, theirs)| own.has_topology_of(theirs))
    }
}

impl Segment {
    /// The tasks of every launch.
    pub fn body(&self) -> std::ops::Range<usize> {
        self.setup..self.tasks.len()
    }

    fn has_topology_of(&self, other: &Self) -> bool {
        self.body().len() == other.body().len()
            && self.body().zip(other.body()).all(|(own, theirs)| self.edges(own).eq(other.edges(theirs)))
    }

    /// Lists what a task of the body waits for, counted from the body's start.
    fn edges(&self, task: usize) -> impl Iterator<Item = usize> {
        self.tasks[task].after.iter().map(|earlier| earlier - self.setup)
    }
}

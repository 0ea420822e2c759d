//! The two forms that a graph takes on its way to a device.
//!
//! A [`Dataflow`](dataflow::Dataflow) has primitive operations on whole tensors, and says nothing of memory. A [`Plan`]
//! has steps that read and write buffers: loops, library calls and callers' kernels.

mod affine;
mod calls;
pub(crate) mod dataflow;
mod host_memory;
mod line_passes;
mod loops;
mod place;
mod plan;
mod step;
mod text;

pub use affine::Affine;
pub(crate) use affine::Obstacle;
pub use calls::{
    AttentionStep, ConvolutionStep, Draws, GemmStep, KernelStep, Matrices, ScatterStep, SuppressionStep,
};
pub use line_passes::LinePass;
pub use loops::{Access, Axis, Failure, Load, Loop, Op, Reducer, Register, Store, Value, register_domain};
pub use place::{Place, ScalarId};
pub use plan::{Check, LANES, Plan, STATUS_BYTES, Segment, Task};
pub use step::Step;

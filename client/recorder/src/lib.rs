//! Records operations on arrays, and sends many of them as one fused graph.
//!
//! An [`Array`] is a view of a storage. A [`Tape`] writes down what is done to arrays, as a `program` in which a write makes a new
//! value. The [`Recorder`] has a tape of its own, which it sends where `cuts` says, or when a value is read. `graphs` finds the
//! program's graph, which `definition` writes. `flights` keeps each launch until it has succeeded, and `replay` runs a failed one
//! again in pieces, so that a failure reaches only what depends on it. `in_place` keeps those pieces from needing copies.

mod array;
mod aside;
mod cuts;
mod definition;
mod flights;
mod frozen;
mod graphs;
mod in_place;
mod layout;
mod manner;
mod operation;
mod program;
mod recorder;
mod replay;
mod state;
mod tape;

pub use array::{Array, Operand};
pub use aside::Aside;
pub use frozen::Frozen;
pub use layout::Layout;
pub use manner::Manner;
pub use operation::Operation;
pub use program::Call;
pub use recorder::Recorder;
pub use tape::Tape;

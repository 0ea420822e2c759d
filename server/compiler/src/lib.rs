//! Turns a graph into a plan, and says what a back end must do to run one.
//!
//! `ops` decomposes each operation into a few primitives, `passes` turns those into steps, and `ir` has the types
//! that they work on.

mod backend;
pub mod harness;
pub mod ir;
mod ledger;
mod ops;
mod passes;

pub use backend::{Allocate, Backend, BadIndex, Bindings, Buffer, Compiled, Compiler, Finished, Work};
pub use ledger::{Charge, Ledger, Quota};
pub use ops::Library;

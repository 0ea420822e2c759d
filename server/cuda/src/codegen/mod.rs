//! Turns loops into CUDA C++.
//!
//! `mapping` decides which points each thread takes, `frame` writes the kernel around them, `values` and `accesses` write
//! the code at those points, and `batch` lets one kernel run several loops. Sizes, strides and constants are arguments,
//! so a new shape seldom needs a new kernel. No text of a caller's ever enters the source.

mod accesses;
mod batch;
mod early_loads;
mod frame;
mod lines;
mod mapping;
mod values;
mod writer;

pub use batch::generate;

/// The source that every kernel of ours starts with.
pub const ELEMENTS: &str = include_str!("elements.cuh");

//! Decomposes a graph's operations into a dataflow of primitives. Each family of operations has a file.

mod attention;
mod builder;
mod elementwise;
mod gemm;
mod graph;
mod movement;
mod reduction;
mod rounding;
mod sorting;
mod state;

pub use attention::HasAttention;
pub use builder::Builder;
pub use gemm::is_row;
pub use graph::decompose;

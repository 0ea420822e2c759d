//! Decomposes a graph's operations into a dataflow of primitives. Each family of operations has a file.

mod activation;
mod arrangement;
mod attention;
mod builder;
mod convolution;
mod doubling;
mod einsum;
mod elementwise;
mod formula;
mod gemm;
mod graph;
mod interpolation;
mod movement;
mod normalization;
mod pooling;
mod quantization;
mod random;
mod recurrent;
mod reduction;
mod rotary;
mod rounding;
mod scatter;
mod selection;
mod sorting;
mod state;
mod strided;
mod windows;

pub use builder::Builder;
pub use gemm::is_row;
pub use graph::{Library, decompose};

//! Reads ONNX files as graphs, and prepares them to run.
//!
//! `import` turns a file into a [`Model`], which is a graph with its weights. `pooling` and `precision` then rewrite it.

#![deny(missing_debug_implementations, missing_docs)]

mod import;
mod model;
mod pooling;
mod precision;

pub use model::Model;
pub use pooling::{Pooling, PoolingMethod};

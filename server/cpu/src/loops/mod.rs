//! Runs a loop a block of points at a time, so that each of its values is one tight loop that the compiler vectorises.

mod block;
mod buffers;
mod machine;
mod reduction;
mod transcendental;
mod traversal;
mod vectors;

pub use machine::run;

//! Our own kernels: those that are written by hand because no loop can express them, and the loading of all.

pub mod attention;
mod loaded;
pub mod scatter;
pub mod suppression;

pub use loaded::{KernelCache, Kernels, LaunchContext};

//! Compiles our own kernels with NVRTC, and keeps the results in memory and on disk.

mod disk;
mod images;

pub use disk::DiskCache;
pub use images::{Image, Images};

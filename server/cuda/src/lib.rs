//! The CUDA back end, and the only crate that knows cudarc.
//!
//! `api` has the raw calls, `driver` and `matmul` wrap them in owning types, and `backend` uses those.

#![allow(unsafe_code)]

mod api;
mod backend;
pub mod baseline;
pub mod compiler;
mod driver;
mod instance;
mod kernels;
mod load;
mod matmul;
mod program;

pub use backend::Cuda;
pub use load::{DRIVER_NOT_FOUND, platform};

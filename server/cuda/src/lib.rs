//! The CUDA back end, and the only crate that knows cudarc.
//!
//! `api` has the raw calls, `driver`, `matmul` and `dnn` wrap them in owning types, and `backend` uses those.
//! `code` prepares a plan on any thread: `codegen` writes its kernels, and `jit` compiles them. `program` then loads it.
//! `libraries` finds the files to load, and `probe` examines them for the doctor.

#![allow(unsafe_code)]

mod api;
mod backend;
pub mod baseline;
mod code;
mod codegen;
pub mod compiler;
mod dnn;
mod driver;
mod instance;
mod jit;
mod kernels;
mod launch;
pub mod libraries;
mod matmul;
pub mod probe;
mod program;
mod rates;
mod target;
mod timing;
mod tuning;

pub use backend::Cuda;
pub use code::CudaCompiler;
pub use program::Options;

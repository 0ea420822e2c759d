//! The front process: it holds the sockets, and never touches CUDA.
//!
//! A request passes through `listen`, `middleware`, `rpc`, `leases`, `scheduler` and `supervisor`,
//! in that order, and from there to a worker process.

mod cli;
mod config;
mod demo;
mod doctor;
mod kernels;
mod leases;
mod listen;
mod middleware;
mod monitoring;
mod rpc;
mod scheduler;
mod server;
mod supervisor;

pub use cli::main;

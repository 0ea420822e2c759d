//! The front process: it holds the sockets, and never touches CUDA.
//!
//! A request passes through `listen`, `middleware`, `rpc`, `leases` or `models`, `scheduler` and
//! `supervisor`, in that order, and from there to a worker process.

mod cli;
mod config;
mod demo;
mod doctor;
mod kernels;
mod leases;
mod listen;
mod logging;
mod middleware;
mod models;
mod monitoring;
mod rpc;
mod scheduler;
mod serve;
mod server;
mod service_manager;
mod supervisor;
mod tls;
mod users;

pub use cli::main;

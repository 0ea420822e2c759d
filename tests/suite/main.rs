//! End-to-end tests against the real binaries. One suite runs on each back end.
//!
//! `cargo test --test suite -- --ignored cuda::` runs it on a GPU.

mod cache;
mod cli;
mod daemon;
mod files;
mod gemm;
mod graphs;
mod large;
mod leases;
mod order;
mod reconnect;
mod refusals;
mod support;
mod transfers;

//! End-to-end tests against the real binaries. One suite runs on each back end.
//!
//! `cargo test --test suite -- --ignored cuda::` runs it on a GPU.

mod access;
mod admission;
mod bench;
mod boundaries;
mod cache;
mod cli;
mod daemon;
mod doctor;
mod editing;
mod files;
mod fused_loops;
mod gemm;
mod generated_source;
mod graphs;
mod inspection;
mod kernels;
mod lapsed_leases;
mod large;
mod leases;
mod long_attention;
mod loops;
mod merged_products;
mod narrow_gemm;
mod operations;
mod order;
mod packed_attention;
mod prepared;
mod random_graphs;
mod reconnect;
mod refusals;
mod repeats;
mod same_host;
mod samples;
mod segments;
mod service;
mod serving;
mod sharing;
mod sorting;
mod spelled_attention;
mod state;
mod support;
mod transfers;
mod transformer_parts;
mod tuning;

//! The Rust client in a service.

mod bounds;
mod connecting;
mod deadlines;
mod healing;
mod observing;

use std::time::Duration;

use telegpu_client::{Client, DType, Gemm, HostTensor};

use crate::support::filled;

const BRIEFLY: Duration = Duration::from_millis(100);

/// A row of 256 KiB.
fn row(value: f64) -> HostTensor {
    filled(DType::F32, &[1, 65_536], value)
}

/// Gives 65,536 times the square of a row's value.
fn square(gpu: &Client, row: &HostTensor) -> Gemm {
    gpu.gemm(row, row).trans_b(true)
}

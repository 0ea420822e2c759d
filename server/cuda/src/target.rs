//! What must be known of a device to compile for it.

use crate::matmul::{Api, Faults};

/// The card and the library that plans are compiled for.
#[derive(Clone)]
pub struct Target {
    pub sm: i32,
    pub multiprocessors: u64,
    /// Whether kernels may use the matrix instructions of sm_90a.
    pub has_hopper_products: bool,
    pub api: Api,
    pub faults: Faults,
}

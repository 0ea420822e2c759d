//! What a back end says about itself.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use telegpu_graph::DType;
use telegpu_graph::ops::Effort;

/// The libraries that a back end loaded, and how many devices they see.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Platform {
    pub devices: u32,
    /// Pairs of a name and a version.
    pub libraries: Vec<(String, String)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub name: String,
    /// Empty on the CPU, like `architecture`.
    pub uuid: String,
    pub architecture: String,
    pub rates: Rates,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MemoryReport {
    pub total: u64,
    /// What could still be allocated, `pooled` included.
    pub free: u64,
    /// Kept from the driver for the next allocation.
    pub pooled: u64,
}

/// Rough speeds per second, good enough to size the scheduler's window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rates {
    pub f64_flops: f64,
    pub f32_flops: f64,
    pub half_flops: f64,
    pub memory_bytes: f64,
    pub eight_bit_flops: f64,
    /// Of a batch of tiny matrices.
    pub products: f64,
}

impl Rates {
    pub fn estimate(&self, effort: Effort) -> Duration {
        const LAUNCH_SECONDS: f64 = 3e-6;
        let flops = match effort.dtype {
            DType::F64 => self.f64_flops,
            DType::F32 => self.f32_flops,
            DType::I8 | DType::F8E4M3 | DType::F8E5M2 => self.eight_bit_flops,
            _ => self.half_flops,
        };
        let seconds = LAUNCH_SECONDS
            + effort.products / self.products
            + (effort.flops / flops).max(effort.bytes_moved / self.memory_bytes);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}

/// Something about this machine that its user should know, under a stable code.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Finding {
    pub code: String,
    pub message: String,
    pub remedy: String,
}

impl Finding {
    pub fn new(code: &str, message: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self { code: code.to_owned(), message: message.into(), remedy: remedy.into() }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}. {}", self.code, self.message, self.remedy)
    }
}

impl std::error::Error for Finding {}

//! What a back end says about itself, and the form in which it takes a kernel.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::DType;
use crate::ops::{Cost, Parameter};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeviceInfo {
    pub name: String,
    /// The UUID and the architecture are empty on the CPU.
    pub uuid: String,
    pub architecture: String,
    /// Roughly how much device memory a worker takes before it holds any tensor.
    pub context_bytes: u64,
    /// The bytes a second that the card's memory can move at most, if it says.
    pub peak_bandwidth: Option<f64>,
    pub rates: Rates,
}

impl DeviceInfo {
    /// Returns the compute capability, such as 90. The CPU has none.
    pub fn sm(&self) -> Option<i32> {
        self.architecture.strip_prefix("sm_")?.parse().ok()
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct MemoryReport {
    pub total: u64,
    /// The bytes that could still be allocated, including `pooled`.
    pub free: u64,
    /// The freed bytes that the pool keeps for later allocations, and has not returned to the driver.
    pub pooled: u64,
}

/// Rough speeds per second, good enough to size the scheduler's window.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Rates {
    pub f64_flops: f64,
    pub f32_flops: f64,
    pub f16_flops: f64,
    pub bf16_flops: f64,
    pub i8_flops: f64,
    pub fp8_flops: f64,
    pub memory_bytes: f64,
    /// How many matrix products a batch of tiny matrices gets through in a second.
    pub products: f64,
}

impl Rates {
    pub fn estimate(&self, cost: Cost) -> Duration {
        const LAUNCH_SECONDS: f64 = 3e-6;
        let flops = match cost.dtype {
            DType::F64 => self.f64_flops,
            DType::F32 => self.f32_flops,
            DType::BF16 => self.bf16_flops,
            DType::I8 => self.i8_flops,
            DType::F8E4M3 | DType::F8E5M2 => self.fp8_flops,
            _ => self.f16_flops,
        };
        let seconds = LAUNCH_SECONDS
            + cost.products / self.products
            + (cost.flops / flops).max(cost.bytes_moved / self.memory_bytes);
        Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
    }
}

/// PTX or a cubin, with the name of the kernel in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KernelImage {
    pub bytes: Vec<u8>,
    pub symbol: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompiledKernel {
    pub image: KernelImage,
    pub parameters: Vec<Parameter>,
    /// Whether its code declares a variable in the device's memory.
    pub has_variables: bool,
}

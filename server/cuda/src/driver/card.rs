//! What the driver reports about a card, before any context exists.

use std::ffi::CStr;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUcomputemode, CUdevice, CUdevice_attribute, CUuuid};
use telegpu_graph::Result;
use telegpu_graph::device::{DeviceInfo, Rates};

use crate::api::{Status, cu, fetch};

/// The driver cannot say what a context takes, and other programs would blur a measurement.
const BARE_CONTEXT_BYTES: u64 = 384 << 20;
pub(super) const DEFAULT_STACK_BYTES: u64 = 1024;

/// A device as it shows without a context.
#[derive(Clone, Copy)]
pub struct Card(pub(super) CUdevice);

impl Card {
    /// Starts the driver, which must be loaded, and counts its devices.
    pub fn count() -> Result<u32> {
        // SAFETY: the first call takes no pointer, and the second writes the count.
        unsafe {
            cu::cuInit(0).or_fail("start")?;
            fetch("count its devices", |count| cu::cuDeviceGetCount(count)).map(|count| count.max(0) as u32)
        }
    }

    pub fn find(ordinal: u32) -> Result<Self> {
        // SAFETY: the call writes its result.
        unsafe { fetch("find the device", |device| cu::cuDeviceGet(device, ordinal as i32)) }.map(Self)
    }

    pub fn name(self) -> Result<String> {
        let mut name = [0_u8; 256];
        // SAFETY: the length is the buffer's.
        unsafe { cu::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.0) }
            .or_fail("name the device")?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// Says all that tells apart cards on which other kernels may be the quickest. A part of a card has fewer multiprocessors.
    pub fn model(self) -> Result<String> {
        Ok(format!("{} sm_{} ×{}", self.name()?, self.sm()?, self.multiprocessors()?))
    }

    pub fn uuid(self) -> Result<String> {
        // SAFETY: the call writes the UUID.
        let uuid: CUuuid =
            unsafe { fetch("identify the device", |uuid| cu::cuDeviceGetUuid_v2(uuid, self.0)) }?;
        let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]))
    }

    /// Returns the compute capability, such as 90.
    pub fn sm(self) -> Result<i32> {
        Ok(10 * self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    pub fn is_exclusive(self) -> Result<bool> {
        Ok(self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_MODE)?
            == CUcomputemode::CU_COMPUTEMODE_EXCLUSIVE_PROCESS as i32)
    }

    /// Whether the card shares the host's memory, as a GB10 or a Jetson does.
    pub fn is_integrated(self) -> Result<bool> {
        Ok(self.attribute(CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 1)
    }

    pub fn describe(self) -> Result<DeviceInfo> {
        let sm = self.sm()?;
        Ok(DeviceInfo {
            name: self.name()?,
            uuid: self.uuid()?,
            architecture: format!("sm_{sm}"),
            context_bytes: BARE_CONTEXT_BYTES + self.resident_threads()? * DEFAULT_STACK_BYTES,
            peak_bandwidth: self.peak_bandwidth()?,
            rates: self.unmeasured_rates()?,
        })
    }

    pub fn multiprocessors(self) -> Result<u64> {
        Ok(self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1) as u64)
    }

    pub fn l2_bytes(self) -> Result<u64> {
        Ok(self.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.max(0) as u64)
    }

    /// Counts the threads that the card can hold at once. The driver sets local memory aside for each of them.
    pub(super) fn resident_threads(self) -> Result<u64> {
        Ok(self.multiprocessors()?
            * self.attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)? as u64)
    }

    pub(super) fn shared_bytes_per_block(self) -> Result<i32> {
        self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    /// Devices that share the host's memory may report no memory clock.
    fn peak_bandwidth(self) -> Result<Option<f64>> {
        let bus_bytes = f64::from(self.attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)?) / 8.0;
        let transfers = f64::from(self.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?) * 2e3;
        Ok(Some(bus_bytes * transfers).filter(|&bytes| bytes > 0.0))
    }

    /// The rates of arithmetic are far below what any card of this size reaches, until they are measured.
    fn unmeasured_rates(self) -> Result<Rates> {
        const CYCLES_PER_TINY_PRODUCT: f64 = 2000.0;
        const SHARE_OF_PEAK: f64 = 0.75;
        const LEAST_FLOPS_PER_SM_CYCLE: f64 = 16.0;
        let number = |attribute| self.attribute(attribute).map(|value| f64::from(value.max(1)));
        let sm_cycles =
            number(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? * number(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? * 1e3;
        let flops = LEAST_FLOPS_PER_SM_CYCLE * sm_cycles;
        Ok(Rates {
            f64_flops: flops / number(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?,
            f32_flops: flops,
            f16_flops: flops,
            bf16_flops: flops,
            i8_flops: flops,
            fp8_flops: flops,
            products: sm_cycles / CYCLES_PER_TINY_PRODUCT,
            memory_bytes: (SHARE_OF_PEAK * self.peak_bandwidth()?.unwrap_or(0.0)).max(20e9),
        })
    }

    fn attribute(self, attribute: CUdevice_attribute) -> Result<i32> {
        // SAFETY: the call writes the value.
        unsafe { fetch("describe the device", |value| cu::cuDeviceGetAttribute(value, attribute, self.0)) }
    }
}

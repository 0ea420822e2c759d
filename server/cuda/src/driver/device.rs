use std::ffi::CStr;
use std::marker::PhantomData;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUdevice, CUdevice_attribute, CUuuid};
use telegpu_compute::{DeviceInfo, Rates};
use telegpu_graph::{Reason, Result};

use crate::api::{Status, cu, fetch};

/// A device whose primary context is current on this thread, for the rest of the process's life.
pub struct Device {
    pub(super) raw: CUdevice,
    _thread: PhantomData<*const ()>,
}

impl Device {
    pub fn open(ordinal: u32) -> Result<Self> {
        crate::platform().map_err(|finding| Reason::DeviceFault.error(finding.to_string()))?;
        // SAFETY: the driver is loaded, and each call writes its result.
        unsafe {
            let raw = fetch("find the device", |device| cu::cuDeviceGet(device, ordinal as i32))?;
            let context = fetch("make a context", |context| cu::cuDevicePrimaryCtxRetain(context, raw))?;
            cu::cuCtxSetCurrent(context).or_fail("enter the context")?;
            Ok(Self { raw, _thread: PhantomData })
        }
    }

    /// Free and total bytes, as the driver counts them.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: both pointers are valid.
        unsafe { cu::cuMemGetInfo_v2(&mut free, &mut total) }.or_fail("measure the device's memory")?;
        Ok((free as u64, total as u64))
    }

    pub fn describe(&self) -> Result<DeviceInfo> {
        let mut name = [0_u8; 256];
        // SAFETY: the length is the buffer's, and the second call writes the UUID.
        let uuid: CUuuid = unsafe {
            cu::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.raw)
                .or_fail("name the device")?;
            fetch("identify the device", |uuid| cu::cuDeviceGetUuid_v2(uuid, self.raw))?
        };
        let hex: String = uuid.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let major = self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            uuid: format!(
                "GPU-{}-{}-{}-{}-{}",
                &hex[..8],
                &hex[8..12],
                &hex[12..16],
                &hex[16..20],
                &hex[20..]
            ),
            architecture: format!(
                "sm_{major}{}",
                self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?
            ),
            rates: self.rates(major)?,
        })
    }

    pub(super) fn shared_bytes_per_block(&self) -> Result<i32> {
        self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
    }

    fn rates(&self, major: i32) -> Result<Rates> {
        const CYCLES_PER_TINY_PRODUCT: f64 = 2000.0;
        const SHARE_OF_PEAK: f64 = 0.75;
        const FLOPS_PER_SM_CYCLE: f64 = 256.0;
        let number = |attribute| self.attribute(attribute).map(|value| f64::from(value.max(1)));
        let sm_cycles =
            number(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? * number(CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? * 1e3;
        let bus_bytes = number(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH)? / 8.0;
        let f32_flops = SHARE_OF_PEAK * FLOPS_PER_SM_CYCLE * sm_cycles;
        let tensor_core_gain = match major {
            ..7 => 1.0,
            9 | 10 => 14.0,
            _ => 4.0,
        };
        Ok(Rates {
            f64_flops: f32_flops / number(CU_DEVICE_ATTRIBUTE_SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO)?,
            f32_flops,
            products: sm_cycles / CYCLES_PER_TINY_PRODUCT,
            half_flops: f32_flops * tensor_core_gain,
            eight_bit_flops: f32_flops * tensor_core_gain,
            // Devices that share the host's memory may report no memory clock.
            memory_bytes: (SHARE_OF_PEAK * bus_bytes * number(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)? * 2e3)
                .max(20e9),
        })
    }

    fn attribute(&self, attribute: CUdevice_attribute) -> Result<i32> {
        // SAFETY: the call writes the value.
        unsafe { fetch("describe the device", |value| cu::cuDeviceGetAttribute(value, attribute, self.raw)) }
    }
}

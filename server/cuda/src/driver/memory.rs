use std::rc::Rc;

use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::{
    CUdeviceptr, CUmemAllocationHandleType, CUmemAllocationType, CUmemLocation, CUmemLocationType,
    CUmemPoolProps, CUmemoryPool, CUresult,
};
use telegpu_compute::{Buffer, Charge};
use telegpu_graph::{Result, refuse};

use super::{Device, Stream};
use crate::api::{Status, cu, fetch};

/// The driver's pooled allocator. Unlike `cuMemFree`, a free does not wait for the device.
///
/// It has a stream of its own that carries no work, so memory is usable on any stream at once.
pub struct Pool {
    raw: CUmemoryPool,
    stream: Stream,
}

impl Pool {
    pub fn new(device: &Device) -> Result<Rc<Self>> {
        let properties = CUmemPoolProps {
            allocType: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: CUmemLocation {
                type_: CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: device.card.0,
            },
            win32SecurityAttributes: std::ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; _],
        };
        let stream = Stream::new(device)?;
        // SAFETY: the properties are valid, and the call writes the handle.
        let raw = unsafe { fetch("make a memory pool", |pool| cu::cuMemPoolCreate(pool, &properties)) }?;
        let pool = Self { raw, stream };
        let mut keep_all = u64::MAX;
        // SAFETY: this attribute is a u64.
        unsafe {
            cu::cuMemPoolSetAttribute(pool.raw, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut keep_all).cast())
        }
        .or_fail("set up a memory pool")?;
        Ok(Rc::new(pool))
    }

    pub fn allocate(self: &Rc<Self>, charge: Charge) -> Result<Option<DeviceBuffer>> {
        let mut address = 0;
        if charge.bytes() > 0 {
            // SAFETY: the pool and its stream are live.
            match unsafe {
                cu::cuMemAllocFromPoolAsync(&mut address, charge.bytes() as usize, self.raw, self.stream.0)
            } {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(None),
                status => status.or_fail("allocate memory")?,
            }
            self.stream.synchronize()?;
        }
        Ok(Some(DeviceBuffer { address, charge, pool: self.clone() }))
    }

    pub fn idle_bytes(&self) -> Result<u64> {
        let bytes = |attribute| {
            // SAFETY: both attributes are a u64, which the call writes.
            unsafe {
                fetch("measure a memory pool", |bytes: *mut u64| {
                    cu::cuMemPoolGetAttribute(self.raw, attribute, bytes.cast())
                })
            }
        };
        Ok(bytes(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)?
            .saturating_sub(bytes(CU_MEMPOOL_ATTR_USED_MEM_CURRENT)?))
    }

    pub fn trim(&self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: the pool is live.
        unsafe { cu::cuMemPoolTrimTo(self.raw, 0) }.or_fail("release pooled memory")
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and its buffers are gone.
        unsafe { cu::cuMemPoolDestroy(self.raw) };
    }
}

pub struct DeviceBuffer {
    address: CUdeviceptr,
    charge: Charge,
    pool: Rc<Pool>,
}

impl DeviceBuffer {
    pub fn bytes(&self) -> u64 {
        self.charge.bytes()
    }

    /// From ordinary memory, which the driver copies before it returns.
    pub fn write(&self, stream: &Stream, bytes: &[u8]) -> Result<()> {
        // SAFETY: the range was checked, and the length is the slice's.
        unsafe {
            cu::cuMemcpyHtoDAsync_v2(
                self.range(0, bytes.len())?,
                bytes.as_ptr().cast(),
                bytes.len(),
                stream.0,
            )
        }
        .or_fail("copy a constant to the device")
    }

    pub fn clear(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the range is the buffer's.
        unsafe { cu::cuMemsetD8Async(self.address, 0, self.bytes() as usize, stream.0) }
            .or_fail("clear a buffer")
    }

    pub(super) fn range(&self, offset: u64, length: usize) -> Result<CUdeviceptr> {
        if offset.checked_add(length as u64).is_none_or(|end| end > self.bytes()) {
            refuse!(Internal, "{length} bytes at {offset} lie outside a buffer of {}", self.bytes());
        }
        Ok(self.address + offset)
    }
}

impl Buffer for DeviceBuffer {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for DeviceBuffer {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: the address came from this pool, and is not used again.
            unsafe { cu::cuMemFreeAsync(self.address, self.pool.stream.0) };
        }
    }
}

//! The driver's stream-ordered allocator.

use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::{
    CUdeviceptr, CUmemAllocationHandleType, CUmemAllocationType, CUmemLocation, CUmemLocationType,
    CUmemPoolProps, CUmemoryPool, CUresult,
};
use telegpu_graph::Result;

use super::allocator::Allocator;
use super::{Device, Stream};
use crate::api::{Status, cu, fetch};

/// The pool has a stream of its own that carries no work, so memory is usable on any stream at once.
pub(super) struct StreamOrderedPool {
    raw: CUmemoryPool,
    stream: Stream,
}

impl StreamOrderedPool {
    /// Returns `None` if the device has no memory pools, which is so on some vGPUs.
    pub fn new(device: &Device) -> Result<Option<Self>> {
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
        let mut raw = std::ptr::null_mut();
        // SAFETY: the properties are valid, and the call writes the handle.
        match unsafe { cu::cuMemPoolCreate(&mut raw, &properties) } {
            CUresult::CUDA_ERROR_NOT_SUPPORTED => return Ok(None),
            status => status.or_fail("make a memory pool")?,
        }
        let pool = Self { raw, stream };
        let mut keep_all = u64::MAX;
        // SAFETY: this attribute is a u64.
        unsafe {
            cu::cuMemPoolSetAttribute(pool.raw, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut keep_all).cast())
        }
        .or_fail("set up a memory pool")?;
        Ok(Some(pool))
    }
}

impl Allocator for StreamOrderedPool {
    fn allocate(&self, bytes: u64) -> Result<Option<CUdeviceptr>> {
        let mut address = 0;
        // SAFETY: the pool and its stream are live.
        match unsafe { cu::cuMemAllocFromPoolAsync(&mut address, bytes as usize, self.raw, self.stream.0) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Ok(None),
            status => status.or_fail("allocate memory")?,
        }
        self.stream.synchronize()?;
        Ok(Some(address))
    }

    unsafe fn free(&self, address: CUdeviceptr, _: u64) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { cu::cuMemFreeAsync(address, self.stream.0) };
    }

    fn idle_bytes(&self) -> Result<u64> {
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

    fn trim(&self) -> Result<()> {
        self.stream.synchronize()?;
        // SAFETY: the pool is live.
        unsafe { cu::cuMemPoolTrimTo(self.raw, 0) }.or_fail("release pooled memory")
    }
}

impl Drop for StreamOrderedPool {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and its buffers are gone.
        unsafe { cu::cuMemPoolDestroy(self.raw) };
    }
}

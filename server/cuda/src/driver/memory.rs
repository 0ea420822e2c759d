use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::sys::CUmemPool_attribute::*;
use cudarc::driver::sys::{
    CUdeviceptr, CUmemAllocationHandleType, CUmemAllocationType, CUmemLocation, CUmemLocationType,
    CUmemPoolProps, CUmemoryPool, CUresult,
};
use telegpu_compute::{Buffer, Charge};
use telegpu_graph::{Reason, Result, refuse};
use telegpu_shm::Region;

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

    fn range(&self, offset: u64, length: usize) -> Result<CUdeviceptr> {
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

/// The arena, registered with the driver so that copies go straight over the bus.
pub struct PinnedArena(Arc<Region>);

impl PinnedArena {
    pub fn register(_: &Device, region: Arc<Region>) -> Result<Self> {
        let start = host_address(&region, &(0..region.size()))?;
        // SAFETY: the mapping stays in place until `drop` has unregistered it.
        unsafe { cu::cuMemHostRegister_v2(start, region.size(), 0) }.or_fail("pin the transfer arena")?;
        Ok(Self(region))
    }

    pub fn write_to(
        &self,
        stream: &Stream,
        arena: Range<usize>,
        buffer: &DeviceBuffer,
        offset: u64,
    ) -> Result<()> {
        let (source, target) = (host_address(&self.0, &arena)?, buffer.range(offset, arena.len())?);
        // SAFETY: both ranges were checked, and nothing holds a reference into the arena.
        unsafe { cu::cuMemcpyHtoDAsync_v2(target, source, arena.len(), stream.0) }
            .or_fail("copy to the device")
    }

    pub fn read_from(
        &self,
        stream: &Stream,
        arena: Range<usize>,
        buffer: &DeviceBuffer,
        offset: u64,
    ) -> Result<()> {
        let (source, target) = (buffer.range(offset, arena.len())?, host_address(&self.0, &arena)?);
        // SAFETY: as in `write_to`.
        unsafe { cu::cuMemcpyDtoHAsync_v2(target, source, arena.len(), stream.0) }
            .or_fail("copy from the device")
    }
}

impl Drop for PinnedArena {
    fn drop(&mut self) {
        if let Ok(start) = host_address(&self.0, &(0..0)) {
            // SAFETY: this address was registered.
            unsafe { cu::cuMemHostUnregister(start) };
        }
    }
}

/// Where a launch's status arrives, without the host having to wait for it.
pub struct PinnedStatus(*mut [i64; 2]);

impl PinnedStatus {
    pub fn new(_: &Device) -> Result<Self> {
        // SAFETY: the call writes the address.
        unsafe { fetch("pin a status", |address| cu::cuMemAllocHost_v2(address, size_of::<[i64; 2]>())) }
            .map(|address| Self(address.cast()))
    }

    pub fn fetch(&self, stream: &Stream, buffer: &DeviceBuffer) -> Result<()> {
        let length = size_of::<[i64; 2]>();
        // SAFETY: both ranges have that length, and no reference to the host's is ever made.
        unsafe { cu::cuMemcpyDtoHAsync_v2(self.0.cast(), buffer.range(0, length)?, length, stream.0) }
            .or_fail("copy a status")
    }

    /// Meaningful once the fetch has finished.
    pub fn get(&self) -> [i64; 2] {
        // SAFETY: the memory is live and aligned, and any bits are numbers.
        unsafe { self.0.read_volatile() }
    }
}

impl Drop for PinnedStatus {
    fn drop(&mut self) {
        // SAFETY: the address came from the driver, and is not used again.
        unsafe { cu::cuMemFreeHost(self.0.cast()) };
    }
}

fn host_address(region: &Region, range: &Range<usize>) -> Result<*mut std::ffi::c_void> {
    let address = region.address(range.start, range.len());
    address.map(|address| address.cast()).map_err(|error| Reason::Internal.error(error.to_string()))
}

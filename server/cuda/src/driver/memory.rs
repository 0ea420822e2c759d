//! Device memory, from the driver's pool or, on a device without pools, from plain allocations.

use std::rc::Rc;

use cudarc::driver::sys::CUdeviceptr;
use telegpu_compiler::{Buffer, Charge};
use telegpu_graph::{Result, refuse};

use super::allocator::Allocator;
use super::plain_allocator::PlainAllocator;
use super::stream_pool::StreamOrderedPool;
use super::{Device, Stream};
use crate::api::{Status, cu};

pub struct Pool(Box<dyn Allocator>);

impl Pool {
    pub fn new(device: &Device) -> Result<Rc<Self>> {
        Ok(Rc::new(match StreamOrderedPool::new(device)? {
            Some(pool) => Self(Box::new(pool)),
            None => Self(Box::new(PlainAllocator::new(device))),
        }))
    }

    pub fn allocate(self: &Rc<Self>, charge: Charge) -> Result<Option<DeviceBuffer>> {
        let address = if charge.bytes() == 0 { Some(0) } else { self.0.allocate(charge.bytes())? };
        Ok(address.map(|address| DeviceBuffer { address, charge, pool: self.clone() }))
    }

    pub fn idle_bytes(&self) -> Result<u64> {
        self.0.idle_bytes()
    }

    pub fn trim(&self) -> Result<()> {
        self.0.trim()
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

    /// Writes bytes from pageable memory, which the driver copies before it returns.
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

    pub fn fill(&self, stream: &Stream, byte: u8) -> Result<()> {
        // SAFETY: the range is the buffer's.
        unsafe { cu::cuMemsetD8Async(self.address, byte, self.bytes() as usize, stream.0) }
            .or_fail("fill a buffer")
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
            // SAFETY: the block came from this allocator, and is not used again.
            unsafe { self.pool.0.free(self.address, self.bytes()) };
        }
    }
}

//! Pinned host memory, which the device reads and writes directly.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::fence;

use telegpu_graph::{Error, Result, refuse};
use telegpu_shm::Region;

use super::{Device, DeviceBuffer, Stream};
use crate::api::{Status, cu, fetch, required};

/// Part of a region, registered with the driver so that copies go straight over the bus.
pub struct PinnedRange {
    region: Arc<Region>,
    pinned: Range<usize>,
}

impl PinnedRange {
    pub fn register(_: &Device, region: Arc<Region>, pinned: Range<usize>) -> Result<Self> {
        let start = address(&region, &pinned)?;
        // SAFETY: the mapping stays in place until `drop` has unregistered it.
        unsafe { cu::cuMemHostRegister_v2(start, pinned.len(), 0) }.or_fail("pin host memory")?;
        Ok(Self { region, pinned })
    }

    pub fn write_to(
        &self,
        stream: &Stream,
        range: Range<usize>,
        buffer: &DeviceBuffer,
        offset: u64,
    ) -> Result<()> {
        let source = self.address(&range)?;
        let target = buffer.range(offset, range.len())?;
        // SAFETY: both ranges were checked, and nothing in this process holds a reference into the region.
        unsafe { cu::cuMemcpyHtoDAsync_v2(target, source, range.len(), stream.0) }
            .or_fail("copy to the device")
    }

    pub fn read_from(
        &self,
        stream: &Stream,
        range: Range<usize>,
        buffer: &DeviceBuffer,
        offset: u64,
    ) -> Result<()> {
        let source = buffer.range(offset, range.len())?;
        let target = self.address(&range)?;
        // SAFETY: both ranges were checked, and nothing in this process holds a reference into the region.
        unsafe { cu::cuMemcpyDtoHAsync_v2(target, source, range.len(), stream.0) }
            .or_fail("copy from the device")
    }

    fn address(&self, range: &Range<usize>) -> Result<*mut c_void> {
        if range.start < self.pinned.start || range.end > self.pinned.end {
            refuse!(Internal, "bytes {range:?} lie outside the pinned {:?}", self.pinned);
        }
        address(&self.region, range)
    }
}

impl Drop for PinnedRange {
    fn drop(&mut self) {
        if let Ok(start) = address(&self.region, &self.pinned) {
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

    /// Reads the status, which is meaningful only once the fetch has finished.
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

/// A number that a stream sets when it gets there, and that the host reads with no call to the driver.
pub struct PinnedMark(*mut u32);

impl PinnedMark {
    /// Fails where streams cannot write to memory. The number starts at 0.
    pub fn new(_: &Device, stream: &Stream) -> Result<Self> {
        // SAFETY: the call writes the address.
        let address =
            unsafe { fetch("pin a mark", |address| cu::cuMemAllocHost_v2(address, size_of::<u32>())) }?;
        let mark = Self(address.cast());
        mark.set(stream, 0)?;
        stream.synchronize()?;
        Ok(mark)
    }

    pub fn set(&self, stream: &Stream, number: u32) -> Result<()> {
        let write = required(&cu::WRITE_VALUE)?;
        // SAFETY: pinned memory has the same address on the device, and no reference to it is ever made.
        unsafe { write(stream.0, self.0 as u64, number, 0) }.or_fail("mark the end of a run")
    }

    /// Whatever the stream wrote to the host before it set this number can be read afterwards.
    pub fn get(&self) -> u32 {
        // SAFETY: the memory is live and aligned, and any bits are a number.
        let number = unsafe { self.0.read_volatile() };
        fence(Acquire);
        number
    }
}

impl Drop for PinnedMark {
    fn drop(&mut self) {
        // SAFETY: the address came from the driver, and is not used again.
        unsafe { cu::cuMemFreeHost(self.0.cast()) };
    }
}

fn address(region: &Region, range: &Range<usize>) -> Result<*mut c_void> {
    let address = region.address(range.start, range.len());
    address.map(|address| address.cast()).map_err(Error::internal)
}

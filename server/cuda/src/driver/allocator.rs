//! What the pool of device memory needs from the allocator beneath it.

use cudarc::driver::sys::CUdeviceptr;
use telegpu_graph::Result;

pub(super) trait Allocator {
    /// Returns a block that is usable on any stream at once, or `None` if the device has no room.
    fn allocate(&self, bytes: u64) -> Result<Option<CUdeviceptr>>;

    /// Keeps the block for later allocations, and does not wait for the device.
    ///
    /// # Safety
    /// The block must have come from `allocate` with that size, and no work may use it any more.
    unsafe fn free(&self, address: CUdeviceptr, bytes: u64);

    fn idle_bytes(&self) -> Result<u64>;

    /// Hands the idle memory back to the driver.
    fn trim(&self) -> Result<()>;
}

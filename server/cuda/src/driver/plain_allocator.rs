//! Plain allocations, for a device without memory pools.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use cudarc::driver::sys::{CUdeviceptr, CUresult};
use telegpu_graph::Result;

use super::Device;
use super::allocator::Allocator;
use crate::api::{Status, cu, required};

/// An idle block serves only its own size, so past this many idle bytes, all are released before a new block is
/// allocated.
const MAX_IDLE_BYTES: u64 = 1 << 30;

/// `cuMemFree` waits for all work on the device, so freed blocks are kept and used again.
pub(super) struct PlainAllocator {
    idle_by_size: RefCell<HashMap<u64, Vec<CUdeviceptr>>>,
    idle_bytes: Cell<u64>,
}

impl PlainAllocator {
    pub fn new(_: &Device) -> Self {
        Self { idle_by_size: RefCell::default(), idle_bytes: Cell::new(0) }
    }

    fn allocate_fresh(&self, bytes: u64) -> Result<Option<CUdeviceptr>> {
        let mut address = 0;
        // SAFETY: the call writes the address.
        match unsafe { required(&cu::ALLOCATE)?(&mut address, bytes as usize) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Ok(None),
            status => status.or_fail("allocate memory").map(|()| Some(address)),
        }
    }
}

impl Allocator for PlainAllocator {
    fn allocate(&self, bytes: u64) -> Result<Option<CUdeviceptr>> {
        let bytes = block_bytes(bytes);
        if let Some(address) = self.idle_by_size.borrow_mut().get_mut(&bytes).and_then(Vec::pop) {
            self.idle_bytes.set(self.idle_bytes.get() - bytes);
            return Ok(Some(address));
        }
        if self.idle_bytes.get() <= MAX_IDLE_BYTES
            && let Some(address) = self.allocate_fresh(bytes)?
        {
            return Ok(Some(address));
        }
        self.trim()?;
        self.allocate_fresh(bytes)
    }

    unsafe fn free(&self, address: CUdeviceptr, bytes: u64) {
        let bytes = block_bytes(bytes);
        self.idle_by_size.borrow_mut().entry(bytes).or_default().push(address);
        self.idle_bytes.set(self.idle_bytes.get() + bytes);
    }

    fn idle_bytes(&self) -> Result<u64> {
        Ok(self.idle_bytes.get())
    }

    fn trim(&self) -> Result<()> {
        self.idle_bytes.set(0);
        for address in self.idle_by_size.take().into_values().flatten() {
            // SAFETY: the block came from `cuMemAlloc`, and no buffer has it.
            unsafe { required(&cu::FREE)?(address) }.or_fail("release memory")?;
        }
        Ok(())
    }
}

/// Rounds a size up to the driver's smallest unit, so that small tensors of similar sizes can share blocks.
fn block_bytes(bytes: u64) -> u64 {
    bytes.next_multiple_of(512)
}

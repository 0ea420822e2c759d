//! The count of device memory in use.

use std::cell::Cell;
use std::rc::Rc;

/// Every allocation is charged here first, so one past the capacity never reaches the device.
pub struct Ledger {
    capacity: u64,
    used: Rc<Cell<u64>>,
}

/// Bytes that count as used until this is dropped.
pub struct Charge {
    bytes: u64,
    used: Rc<Cell<u64>>,
}

impl Ledger {
    pub fn new(capacity: u64) -> Self {
        Self { capacity, used: Rc::default() }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self) -> u64 {
        self.used.get()
    }

    pub fn charge(&self, bytes: u64) -> Option<Charge> {
        self.used.set(self.used().checked_add(bytes).filter(|&used| used <= self.capacity)?);
        Some(Charge { bytes, used: self.used.clone() })
    }
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.used.set(self.used.get() - self.bytes);
    }
}

//! The count of device memory in use, and whose it is.

use std::cell::Cell;
use std::rc::Rc;

use telegpu_shm::{Payer, Tally};

/// Every allocation is charged here first, so one past the capacity or a quota never reaches the device.
pub struct Ledger {
    capacity: u64,
    counters: Rc<Counters>,
    /// New charges go to this payer.
    pub payer: Payer,
}

struct Counters {
    used: Cell<u64>,
    /// The tally that all workers share, with this worker's row in it.
    tally: Option<Rc<(Tally, usize)>>,
}

/// Bytes that count as used until this is dropped.
pub struct Charge {
    bytes: u64,
    payer: Payer,
    counters: Rc<Counters>,
}

#[derive(Clone, Copy)]
pub struct Quota {
    pub limit: u64,
    pub held: u64,
}

impl Ledger {
    pub fn new(capacity: u64, tally: Option<(Tally, usize)>) -> Self {
        Self {
            capacity,
            counters: Rc::new(Counters { used: Cell::new(0), tally: tally.map(Rc::new) }),
            payer: 0,
        }
    }

    /// Makes a ledger for what the driver allocates by itself. That counts against the payer's quota, and not
    /// against the capacity.
    pub fn for_overhead(&self) -> Self {
        Self {
            capacity: u64::MAX,
            counters: Rc::new(Counters { used: Cell::new(0), tally: self.counters.tally.clone() }),
            payer: self.payer,
        }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self) -> u64 {
        self.counters.used.get()
    }

    /// Returns the payer's quota, if it has one.
    pub fn quota(&self) -> Option<Quota> {
        let (tally, _) = self.counters.tally.as_deref()?;
        Some(Quota { limit: tally.limit(self.payer)?, held: tally.held(self.payer) })
    }

    pub fn charge(&self, bytes: u64) -> Option<Charge> {
        let used = self.used().checked_add(bytes).filter(|&used| used <= self.capacity)?;
        if let Some((tally, row)) = self.counters.tally.as_deref()
            && !tally.take(*row, self.payer, bytes)
        {
            return None;
        }
        self.counters.used.set(used);
        Some(Charge { bytes, payer: self.payer, counters: self.counters.clone() })
    }
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.counters.used.set(self.counters.used.get() - self.bytes);
        if let Some((tally, row)) = self.counters.tally.as_deref() {
            tally.give_back(*row, self.payer, self.bytes);
        }
    }
}

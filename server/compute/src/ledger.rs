//! The count of device memory in use, and whose it is.

use std::cell::Cell;
use std::rc::Rc;

use telegpu_shm::{Payer, Tally};

/// Every allocation is charged here first, so one past the capacity or a quota never reaches the device.
pub struct Ledger {
    capacity: u64,
    books: Rc<Books>,
    /// Whom charges go to.
    pub payer: Payer,
}

struct Books {
    used: Cell<u64>,
    /// With this worker's row.
    tally: Option<Rc<(Tally, usize)>>,
}

/// Bytes that count as used until this is dropped.
pub struct Charge {
    bytes: u64,
    payer: Payer,
    books: Rc<Books>,
}

#[derive(Clone, Copy)]
pub struct Quota {
    pub limit: u64,
    pub held: u64,
}

impl Ledger {
    pub fn new(capacity: u64, tally: Option<(Tally, usize)>) -> Self {
        Self { capacity, books: Rc::new(Books { used: Cell::new(0), tally: tally.map(Rc::new) }), payer: 0 }
    }

    /// For what the driver allocates by itself. It counts against the payer's quota, and not against the capacity.
    pub fn for_overhead(&self) -> Self {
        Self {
            capacity: u64::MAX,
            books: Rc::new(Books { used: Cell::new(0), tally: self.books.tally.clone() }),
            payer: self.payer,
        }
    }

    pub fn capacity(&self) -> u64 {
        self.capacity
    }

    pub fn used(&self) -> u64 {
        self.books.used.get()
    }

    /// The payer's, if there is one.
    pub fn quota(&self) -> Option<Quota> {
        let (tally, _) = self.books.tally.as_deref()?;
        Some(Quota { limit: tally.limit(self.payer)?, held: tally.held(self.payer) })
    }

    pub fn charge(&self, bytes: u64) -> Option<Charge> {
        let used = self.used().checked_add(bytes).filter(|&used| used <= self.capacity)?;
        self.books.tally.as_deref().is_none_or(|(tally, row)| tally.take(*row, self.payer, bytes)).then(
            || {
                self.books.used.set(used);
                Charge { bytes, payer: self.payer, books: self.books.clone() }
            },
        )
    }
}

impl Charge {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.books.used.set(self.books.used.get() - self.bytes);
        self.books
            .tally
            .as_deref()
            .into_iter()
            .for_each(|(tally, row)| tally.give_back(*row, self.payer, self.bytes));
    }
}

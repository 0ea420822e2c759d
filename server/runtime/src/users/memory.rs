//! Assigns the columns of the shared memory tally to users, and its rows to workers.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use telegpu_shm::{Payer, Tally};

use super::lapsed::LapsedLeases;
use crate::supervisor::Link;

/// The tally's last row is no worker's. It counts parked tensors, so that parking changes nothing about a quota.
const PARKED_ROW: usize = Tally::ROWS - 1;

pub struct MemoryBook {
    pub tally: Tally,
    /// The leases whose memory can be taken back.
    pub(crate) lapsed: Arc<LapsedLeases>,
    columns: Mutex<Vec<Weak<Payer>>>,
    /// Each row that is taken, with its worker once that has started.
    rows: Mutex<Vec<Option<Weak<Link>>>>,
}

/// A worker's row in the memory tally. Dropping it clears the row, so the process must be gone or killed by then.
pub struct Row {
    pub index: usize,
    pub book: Arc<MemoryBook>,
}

/// Counts a parked tensor against its user's quota until it is dropped.
pub struct ParkedCharge {
    book: Arc<MemoryBook>,
    payer: Payer,
    bytes: u64,
}

impl MemoryBook {
    pub fn new() -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            tally: Tally::create()?,
            lapsed: Arc::default(),
            columns: Mutex::default(),
            rows: Mutex::new(vec![None; PARKED_ROW]),
        }))
    }

    /// Assigns a free column to a new user. A removed user's column is reused only once their cached plans
    /// are gone too.
    pub(super) fn column(&self) -> Result<Arc<Payer>> {
        let mut columns = self.columns.lock();
        let is_free = |&column: &usize| {
            columns
                .get(column)
                .is_none_or(|owner| owner.strong_count() == 0 && self.tally.held(column as Payer) == 0)
        };
        let column = (0..Tally::COLUMNS)
            .find(is_free)
            .with_context(|| format!("a server can have {} users", Tally::COLUMNS - 1))?;
        let payer = Arc::new(column as Payer);
        let length = columns.len().max(column + 1);
        columns.resize(length, Weak::new());
        columns[column] = Arc::downgrade(&payer);
        Ok(payer)
    }

    pub fn charge_parked(self: &Arc<Self>, payer: Payer, bytes: u64) -> ParkedCharge {
        self.tally.add(PARKED_ROW, payer, bytes);
        ParkedCharge { book: self.clone(), payer, bytes }
    }

    pub fn held_on_devices(&self, payer: Payer) -> u64 {
        (0..PARKED_ROW).map(|row| self.tally.held_in(row, payer)).sum()
    }

    pub fn held_while_parked(&self, payer: Payer) -> u64 {
        self.tally.held_in(PARKED_ROW, payer)
    }

    pub fn has_free_row(&self) -> bool {
        self.rows.lock().iter().any(Option::is_none)
    }

    /// Returns whether the worker still has its row, which it keeps until its process has gone.
    pub fn has_row_for(&self, link: &Arc<Link>) -> bool {
        self.rows.lock().iter().flatten().any(|worker| worker.as_ptr() == Arc::as_ptr(link))
    }

    pub fn row(self: &Arc<Self>) -> Option<Row> {
        let mut rows = self.rows.lock();
        let index = rows.iter().position(Option::is_none)?;
        rows[index] = Some(Weak::new());
        Some(Row { index, book: self.clone() })
    }

    /// Returns the workers in which the user holds memory, less those that would not answer.
    pub fn holders(&self, payer: Payer) -> Vec<Arc<Link>> {
        let rows = self.rows.lock();
        let holding = rows.iter().enumerate().filter(|&(row, _)| self.tally.held_in(row, payer) > 0);
        holding.filter_map(|(_, link)| link.as_ref()?.upgrade()).filter(|link| link.is_responsive()).collect()
    }
}

impl Row {
    pub fn belongs_to(&self, link: &Arc<Link>) {
        self.book.rows.lock()[self.index] = Some(Arc::downgrade(link));
    }

    fn clear(&self) {
        let columns = self.book.columns.lock();
        for column in 0..columns.len() {
            self.book.tally.clear(self.index, column as Payer);
        }
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        self.clear();
        self.book.rows.lock()[self.index] = None;
    }
}

impl Drop for ParkedCharge {
    fn drop(&mut self) {
        self.book.tally.give_back(PARKED_ROW, self.payer, self.bytes);
    }
}

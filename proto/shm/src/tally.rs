//! How much device memory each user holds in each worker, where all of them can see it.
//!
//! A quota is summed over devices, so no worker could enforce it alone. Each writes only its own row,
//! which is why a worker can die at any moment and leave nothing but a row to clear.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::Region;

/// A user's column in the tally. Column 0 is for the server's own work.
pub type Payer = u16;

/// A shared table of device memory, with a row for each worker and a column for each user. Its region is
/// private, because its words may only be used atomically.
pub struct Tally(Region);

impl Tally {
    pub const ROWS: usize = 511;
    pub const COLUMNS: usize = 8192;

    /// Makes an empty tally. Only the pages of the columns in use take memory.
    pub fn create() -> io::Result<Self> {
        Region::create("telegpu-tally", 8 * (Self::ROWS + 1) * Self::COLUMNS).map(Self)
    }

    /// Takes a region that another process has [shared](Self::share).
    pub fn open(region: Region) -> Self {
        Self(region)
    }

    /// Returns another mapping of the tally, to send to another process.
    pub fn share(&self) -> io::Result<Region> {
        Region::of_file(self.0.file()?.try_clone_to_owned()?)
    }

    /// Returns one cell of the table. The word after a column's last row holds that user's limit.
    fn word(&self, row: usize, payer: Payer) -> &AtomicU64 {
        self.0.word(8 * (usize::from(payer) * (Self::ROWS + 1) + row))
    }

    pub fn set_limit(&self, payer: Payer, bytes: Option<u64>) {
        self.word(Self::ROWS, payer).store(bytes.unwrap_or(0), SeqCst);
    }

    pub fn limit(&self, payer: Payer) -> Option<u64> {
        Some(self.word(Self::ROWS, payer).load(SeqCst)).filter(|&bytes| bytes > 0)
    }

    pub fn held_in(&self, row: usize, payer: Payer) -> u64 {
        self.word(row, payer).load(SeqCst)
    }

    pub fn held(&self, payer: Payer) -> u64 {
        (0..Self::ROWS).fold(0, |sum: u64, row| sum.saturating_add(self.held_in(row, payer)))
    }

    /// Charges bytes to a user, unless that exceeds their limit. It adds before it sums, so of two workers
    /// that race, at least one sees the other.
    pub fn take(&self, row: usize, payer: Payer, bytes: u64) -> bool {
        self.add(row, payer, bytes);
        let fits = bytes == 0 || self.limit(payer).is_none_or(|limit| self.held(payer) <= limit);
        if !fits {
            self.give_back(row, payer, bytes);
        }
        fits
    }

    /// Charges bytes to a user, whatever their limit.
    pub fn add(&self, row: usize, payer: Payer, bytes: u64) {
        self.word(row, payer).fetch_add(bytes, SeqCst);
    }

    pub fn give_back(&self, row: usize, payer: Payer, bytes: u64) {
        // The subtraction saturates, since a worker that is being killed may find its row already cleared.
        let _ = self.word(row, payer).fetch_update(SeqCst, SeqCst, |held| Some(held.saturating_sub(bytes)));
    }

    pub fn clear(&self, row: usize, payer: Payer) {
        self.word(row, payer).store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_workers_never_hold_more_than_the_limit_together() {
        let tally = Tally::create().unwrap();
        let holding = AtomicU64::new(0);
        tally.set_limit(7, Some(100));
        let work = |row| {
            for _ in (0..5000).filter(|_| tally.take(row, 7, 60)) {
                assert_eq!(holding.fetch_add(1, SeqCst), 0);
                std::thread::yield_now();
                holding.fetch_sub(1, SeqCst);
                tally.give_back(row, 7, 60);
            }
        };
        std::thread::scope(|scope| [0, 1, Tally::ROWS - 1].map(|row| drop(scope.spawn(move || work(row)))));
        assert!(tally.take(0, 7, 100) && !tally.take(1, 7, 1) && tally.take(1, 8, 101));
    }
}

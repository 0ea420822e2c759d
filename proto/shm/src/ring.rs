//! One direction of a channel: a pipe of bytes with one writer and one reader.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::Region;

/// Each word has two cache lines to itself, as processors fetch them in pairs.
const WORD_SPACING: usize = 128;
const HEADER_BYTES: usize = 4 * WORD_SPACING;

/// The reader reports its position only after it has read the ring's capacity divided by this. Reporting
/// every message would move a cache line between the two processes each time.
const PARTS_BETWEEN_REPORTS: u64 = 4;

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub region: &'a Region,
    pub start: usize,
    /// How far this side has written or read. It is private, so the other process cannot change it.
    pub position: &'a AtomicU64,
}

impl<'a> Ring<'a> {
    pub const fn bytes_for(capacity: usize) -> usize {
        HEADER_BYTES + capacity
    }

    /// Returns how many bytes the ring holds. A channel's region has two rings, each with a header.
    fn capacity(self) -> usize {
        self.region.size() / 2 - HEADER_BYTES
    }

    fn written(self) -> &'a AtomicU64 {
        self.region.word(self.start)
    }

    fn consumed(self) -> &'a AtomicU64 {
        self.region.word(self.start + WORD_SPACING)
    }

    /// Returns the count of the reading side's threads that are polling, and so need no wake-up.
    pub fn pollers(self) -> &'a AtomicU64 {
        self.region.word(self.start + 2 * WORD_SPACING)
    }

    /// Returns the flag that is set while the writer holds bytes that did not fit.
    pub fn wants_room(self) -> &'a AtomicU64 {
        self.region.word(self.start + 3 * WORD_SPACING)
    }

    /// Returns whether everything that was written has been read. Only the reading side may call this.
    pub fn is_empty(self) -> bool {
        self.written().load(SeqCst) == self.position.load(Relaxed)
    }

    /// Writes as many bytes as fit, and says how many.
    pub fn write(self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.position.load(Relaxed);
        let count = bytes.len().min(self.capacity() - self.filled(written, self.consumed().load(SeqCst))?);
        let (offset, before_wrap) = self.locate(written, count);
        self.region.write(offset, &bytes[..before_wrap])?;
        if before_wrap < count {
            self.region.write(self.start + HEADER_BYTES, &bytes[before_wrap..count])?;
        }
        let end = written.wrapping_add(count as u64);
        self.position.store(end, Relaxed);
        self.written().store(end, SeqCst);
        Ok(count)
    }

    /// Moves every waiting byte to `bytes`, and says whether the writer was told of new room.
    pub fn read(self, bytes: &mut Vec<u8>) -> io::Result<bool> {
        let start = self.position.load(Relaxed);
        let end = self.written().load(SeqCst);
        let count = self.filled(end, start)?;
        if count == 0 {
            return Ok(false);
        }
        let (offset, before_wrap) = self.locate(start, count);
        self.region.append_to(offset, before_wrap, bytes)?;
        if before_wrap < count {
            self.region.append_to(self.start + HEADER_BYTES, count - before_wrap, bytes)?;
        }
        self.position.store(end, Relaxed);
        let unreported = end.wrapping_sub(self.consumed().load(Relaxed));
        let is_due = unreported >= self.capacity() as u64 / PARTS_BETWEEN_REPORTS;
        if is_due {
            self.consumed().store(end, SeqCst);
        }
        Ok(is_due)
    }

    fn locate(self, position: u64, count: usize) -> (usize, usize) {
        let index = (position % self.capacity() as u64) as usize;
        (self.start + HEADER_BYTES + index, count.min(self.capacity() - index))
    }

    fn filled(self, written: u64, consumed: u64) -> io::Result<usize> {
        match written.wrapping_sub(consumed) {
            count if count <= self.capacity() as u64 => Ok(count as usize),
            _ => {
                Err(io::Error::new(io::ErrorKind::InvalidData, "the other process corrupted the shared ring"))
            }
        }
    }
}

//! One direction of a channel: a pipe of bytes with one writer and one reader.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use crate::Region;

/// Each word has two cache lines to itself, as processors fetch them in pairs.
const WORD_SPACING: usize = 128;
const HEADER_BYTES: usize = 4 * WORD_SPACING;

#[derive(Clone, Copy)]
pub struct Ring<'a> {
    pub region: &'a Region,
    pub start: usize,
}

impl<'a> Ring<'a> {
    pub const fn bytes_for(capacity: usize) -> usize {
        HEADER_BYTES + capacity
    }

    /// A channel's region holds two rings.
    fn capacity(self) -> usize {
        self.region.size() / 2 - HEADER_BYTES
    }

    fn written(self) -> &'a AtomicU64 {
        self.region.word(self.start)
    }

    fn consumed(self) -> &'a AtomicU64 {
        self.region.word(self.start + WORD_SPACING)
    }

    /// How many of the reading side's threads are polling, and so need no wake-up.
    pub fn pollers(self) -> &'a AtomicU64 {
        self.region.word(self.start + 2 * WORD_SPACING)
    }

    /// Set while the writer holds bytes that did not fit.
    pub fn wants_room(self) -> &'a AtomicU64 {
        self.region.word(self.start + 3 * WORD_SPACING)
    }

    pub fn is_empty(self) -> bool {
        self.written().load(SeqCst) == self.consumed().load(SeqCst)
    }

    /// Writes as many bytes as fit, and says how many.
    pub fn write(self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.written().load(SeqCst);
        let count = bytes.len().min(self.capacity() - self.filled(written, self.consumed().load(SeqCst))?);
        let (offset, before_wrap) = self.locate(written, count);
        self.region.write(offset, &bytes[..before_wrap])?;
        self.region.write(self.start + HEADER_BYTES, &bytes[before_wrap..count])?;
        self.written().store(written.wrapping_add(count as u64), SeqCst);
        Ok(count)
    }

    /// Moves every waiting byte to `bytes`, and says how many.
    pub fn read(self, bytes: &mut Vec<u8>) -> io::Result<usize> {
        let consumed = self.consumed().load(SeqCst);
        let count = self.filled(self.written().load(SeqCst), consumed)?;
        if count > 0 {
            let (offset, before_wrap) = self.locate(consumed, count);
            self.region.append_to(offset, before_wrap, bytes)?;
            self.region.append_to(self.start + HEADER_BYTES, count - before_wrap, bytes)?;
            self.consumed().store(consumed.wrapping_add(count as u64), SeqCst);
        }
        Ok(count)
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

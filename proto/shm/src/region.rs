//! Shared memory, as a mapped `memfd` whose size is sealed.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

/// A copy holds the lock of one block of this size at a time.
const BLOCK_BYTES: usize = 1 << 20;
/// Blocks share this many locks, so that copies to different blocks seldom wait for each other.
const LOCKS: usize = 64;

/// Memory that is shared with another process. That process may write at any time, so no reference to the
/// bytes is handed out, except by [`Exclusive`].
#[derive(Debug)]
pub struct Region {
    /// The file is kept only by a region that may be passed to another process.
    file: Option<OwnedFd>,
    identity: u64,
    map: MmapRaw,
    /// These locks keep two threads of this process from copying the same bytes at once, which would be a data race.
    locks: Box<[Mutex<()>; LOCKS]>,
}

impl Region {
    /// Makes a zeroed region. Child processes do not inherit it.
    pub fn create(name: &str, length: usize) -> io::Result<Self> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, length as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::of_file(file)
    }

    /// Maps a region as [`open`](Self::open) does, but keeps its file so that it can be passed on.
    pub(crate) fn of_file(file: OwnedFd) -> io::Result<Self> {
        Ok(Self { file: Some(file.try_clone()?), ..Self::open(file)? })
    }

    /// Maps a region that another process made.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared region could shrink while in use; seal its size first"));
        }
        let map = MmapOptions::new().map_raw(&file)?;
        let locks = Box::new([const { Mutex::new(()) }; LOCKS]);
        Ok(Self { file: None, identity: fs::fstat(&file)?.st_ino, map, locks })
    }

    /// Returns a number that identifies the region, and is the same in every process that maps it.
    pub fn identity(&self) -> u64 {
        self.identity
    }

    /// Returns whether every page has been touched. The process that touches a page first is charged for it.
    pub fn is_populated(&self) -> io::Result<bool> {
        const SECTOR_BYTES: u64 = 512;
        Ok(fs::fstat(self.file()?)?.st_blocks as u64 * SECTOR_BYTES >= self.size() as u64)
    }

    pub(crate) fn file(&self) -> io::Result<BorrowedFd<'_>> {
        self.file
            .as_ref()
            .map(AsFd::as_fd)
            .ok_or_else(|| io::Error::other("only its maker can pass a region on"))
    }

    pub(crate) fn close_file(&mut self) {
        self.file = None;
    }

    pub fn size(&self) -> usize {
        self.map.len()
    }

    /// Returns the address of a range, for a device to copy from or to.
    pub fn address(&self, offset: usize, length: usize) -> io::Result<*mut u8> {
        if offset.checked_add(length).is_none_or(|end| end > self.size()) {
            let problem =
                format!("{length} bytes at {offset} lie outside a shared region of {}", self.size());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        Ok(self.map.as_mut_ptr().wrapping_add(offset))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.for_each_block(offset, bytes.len(), |target, part| {
            let source = &bytes[part];
            // SAFETY: the target lies in the mapping, its block is locked, and no slice can point into the mapping.
            unsafe { target.copy_from_nonoverlapping(source.as_ptr(), source.len()) };
        })
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        self.for_each_block(offset, bytes.len(), |source, part| {
            let target = &mut bytes[part];
            // SAFETY: the source lies in the mapping, its block is locked, and no slice can point into the
            // mapping. Any bits are valid bytes, whatever the other process is doing.
            unsafe { source.copy_to_nonoverlapping(target.as_mut_ptr(), target.len()) };
        })
    }

    /// Appends a range to `bytes`. Unlike [`read`](Self::read), it needs no initialised destination.
    pub fn append_to(&self, offset: usize, length: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        self.for_each_block(offset, length, |source, part| {
            bytes.reserve(length - part.start);
            // SAFETY: the source is as in `read`, and the copy initialises room that was just reserved.
            unsafe {
                source.copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), part.len());
                bytes.set_len(bytes.len() + part.len());
            }
        })
    }

    /// Cuts a range at the blocks' borders. `copy` gets each part's address and its place in the range, in order,
    /// while the part's block is locked.
    fn for_each_block(
        &self,
        offset: usize,
        length: usize,
        mut copy: impl FnMut(*mut u8, Range<usize>),
    ) -> io::Result<()> {
        let address = self.address(offset, length)?;
        let mut start = 0;
        while start < length {
            let block = (offset + start) / BLOCK_BYTES;
            let end = length.min((block + 1) * BLOCK_BYTES - offset);
            let _lock = self.locks[block % LOCKS].lock().unwrap_or_else(PoisonError::into_inner);
            copy(address.wrapping_add(start), start..end);
            start = end;
        }
        Ok(())
    }

    /// Returns the atomic word at `offset`. The caller must own the region, and never copy to or from the word's bytes.
    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.size());
        // SAFETY: the word is aligned, lives as long as `self`, and is only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }
}

/// A region that the other process touches only while it is asked to, as a server does with a client's.
#[derive(Debug)]
pub struct Exclusive(Region);

impl Exclusive {
    /// # Safety
    ///
    /// While a slice of it is alive, no other process and no device may write to the region. This process must
    /// have no other mapping of it.
    pub unsafe fn trust(region: Region) -> Self {
        Self(region)
    }

    /// Touches every page of a new region.
    pub fn populate(&mut self) {
        const SMALLEST_PAGE: usize = 4096;
        self.as_mut().iter_mut().step_by(SMALLEST_PAGE).for_each(|byte| *byte = 0);
    }
}

impl AsRef<[u8]> for Exclusive {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self` and cannot shrink, and `trust` rules out other writers.
        unsafe { std::slice::from_raw_parts(self.0.map.as_ptr(), self.0.size()) }
    }
}

impl AsMut<[u8]> for Exclusive {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping lives as long as `self` and cannot shrink, `trust` rules out other writers, and
        // the borrow is unique.
        unsafe { std::slice::from_raw_parts_mut(self.0.map.as_mut_ptr(), self.0.size()) }
    }
}

/// Asks for huge pages for memory that is about to be filled for the first time. Faulting in small pages
/// would take longer than the filling.
pub fn prefer_huge_pages(bytes: &mut [u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let pages = bytes.get_mut(bytes.as_ptr().align_offset(HUGE_PAGE)..).unwrap_or_default();
    // SAFETY: the range is the slice's, and this advice changes no byte. A kernel that refuses it does nothing.
    unsafe {
        libc::madvise(pages.as_mut_ptr().cast(), pages.len() / HUGE_PAGE * HUGE_PAGE, libc::MADV_HUGEPAGE)
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_outside_the_region_is_refused() {
        let region = Region::create("test", 4096).unwrap();
        region.write(4094, b"ok").unwrap();
        assert!(region.write(4095, b"no").is_err());
        assert!(region.read(usize::MAX, &mut [0; 2]).is_err());
    }

    #[test]
    fn a_copy_across_blocks_keeps_every_byte_in_its_place() {
        let region = Region::create("test", 3 * BLOCK_BYTES).unwrap();
        let bytes = Vec::from_iter(0..251).repeat(BLOCK_BYTES / 200);
        region.write(BLOCK_BYTES - 7, &bytes).unwrap();
        let mut read = vec![0; bytes.len() - 3];
        region.read(BLOCK_BYTES - 4, &mut read).unwrap();
        let mut appended = bytes[..9].to_vec();
        region.append_to(BLOCK_BYTES + 2, bytes.len() - 9, &mut appended).unwrap();
        assert!(read == bytes[3..] && appended == bytes);
    }

    #[test]
    fn threads_that_copy_the_same_bytes_take_turns() {
        let region = Region::create("test", BLOCK_BYTES).unwrap();
        let write_and_read = |value: u8| {
            let written = vec![value; BLOCK_BYTES];
            let mut read = vec![0; BLOCK_BYTES];
            for _ in 0..500 {
                region.write(0, &written).unwrap();
                region.read(0, &mut read).unwrap();
                assert!(read[1..] == read[..BLOCK_BYTES - 1], "it read parts of two writes");
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| write_and_read(1));
            write_and_read(2);
        });
    }

    #[test]
    fn a_region_cannot_shrink() {
        assert!(fs::ftruncate(Region::create("test", 4096).unwrap().file().unwrap(), 16).is_err());

        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(Region::open(unsealed).unwrap_err().to_string().contains("could shrink"));
    }
}

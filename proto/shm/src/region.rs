//! A size-sealed `memfd`, mapped.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{self, MemfdFlags, SealFlags};

/// The other process may write at any time, so no reference to the bytes is ever handed out.
#[derive(Debug)]
pub struct Region {
    file: OwnedFd,
    map: MmapRaw,
}

impl Region {
    /// A zeroed region. Child processes do not inherit it.
    pub fn create(name: &str, length: usize) -> io::Result<Self> {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, length as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Self::open(file)
    }

    /// Maps a region that another process made.
    pub fn open(file: OwnedFd) -> io::Result<Self> {
        if !fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::Error::other("the shared region could shrink while in use; seal its size first"));
        }
        let map = MmapOptions::new().map_raw(&file)?;
        Ok(Self { file, map })
    }

    pub fn size(&self) -> usize {
        self.map.len()
    }

    /// The address of a range, for a device to copy from or to.
    pub fn address(&self, offset: usize, length: usize) -> io::Result<*mut u8> {
        if offset.checked_add(length).is_none_or(|end| end > self.size()) {
            let problem =
                format!("{length} bytes at {offset} lie outside a shared region of {}", self.size());
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        Ok(self.map.as_mut_ptr().wrapping_add(offset))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let target = self.address(offset, bytes.len())?;
        // SAFETY: the range lies in the mapping, and no slice can point into the mapping.
        unsafe { target.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> io::Result<()> {
        let source = self.address(offset, bytes.len())?;
        // SAFETY: as in `write`. Any bits are valid bytes, whatever the other process is doing.
        unsafe { source.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    /// Like [`read`](Self::read), without first filling the destination.
    pub fn append_to(&self, offset: usize, length: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        let source = self.address(offset, length)?;
        bytes.reserve(length);
        // SAFETY: the source lies in the mapping, and the copy initialises the room just reserved.
        unsafe {
            source.copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), length);
            bytes.set_len(bytes.len() + length);
        }
        Ok(())
    }

    pub(crate) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.size());
        // SAFETY: the word is aligned, lives as long as `self`, and is only ever used atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }
}

impl AsFd for Region {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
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
    fn a_region_cannot_shrink() {
        assert!(fs::ftruncate(Region::create("test", 4096).unwrap(), 16).is_err());

        let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
        fs::ftruncate(&unsealed, 4096).unwrap();
        assert!(Region::open(unsealed).unwrap_err().to_string().contains("could shrink"));
    }
}

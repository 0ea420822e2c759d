//! A file of parked tensors. It holds only their bytes, and a lease's record says where each lies.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
use telegpu_graph::{Error, Reason, Result, printable};

use crate::settings::CHUNK_BYTES;

/// After this much, the written pages go to the disk and leave the page cache, which they would otherwise fill.
const SYNC_BYTES: u64 = 16 << 20;

/// The file is removed when this is dropped, unless a record names it.
pub struct TensorFile {
    path: PathBuf,
    is_recorded: AtomicBool,
}

pub struct TensorWriter {
    file: Arc<TensorFile>,
    open: File,
    unsynced_bytes: AtomicU64,
}

impl TensorFile {
    pub(super) fn at(path: PathBuf, is_recorded: bool) -> Arc<Self> {
        Arc::new(Self { path, is_recorded: is_recorded.into() })
    }

    pub fn name(&self) -> String {
        name_of(&self.path)
    }

    pub fn set_recorded(&self, is_recorded: bool) {
        self.is_recorded.store(is_recorded, SeqCst);
    }

    /// Hands a range to `take` in chunks, each with its position. It fails afterwards if they lack the checksum.
    pub fn read(
        &self,
        range: Range<u64>,
        checksum: u32,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let failed = |error| unreadable(&self.path, error);
        let open = File::open(&self.path).map_err(failed)?;
        let mut found = crc32fast::Hasher::new();
        let mut buffer = vec![0; CHUNK_BYTES.min(range.end - range.start) as usize];
        for position in range.clone().step_by(CHUNK_BYTES as usize) {
            let chunk = &mut buffer[..CHUNK_BYTES.min(range.end - position) as usize];
            open.read_exact_at(chunk, position).map_err(failed)?;
            found.update(chunk);
            take(position, chunk)?;
        }
        let _ = fadvise(&open, range.start, (range.end - range.start).try_into().ok(), Advice::DontNeed);
        if found.finalize() == checksum {
            Ok(())
        } else {
            Err(damaged(&self.path, "a checksum does not match"))
        }
    }

    /// Frees the disk's blocks in a range. Where the file system cannot, they stay until the whole file goes.
    pub fn give_back(self: Arc<Self>, range: Range<u64>) {
        if Arc::strong_count(&self) > 1
            && !self.is_recorded.load(SeqCst)
            && let Ok(open) = File::options().write(true).open(&self.path)
        {
            let _ = fallocate(
                open,
                FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
                range.start,
                range.end - range.start,
            );
        }
    }
}

impl Drop for TensorFile {
    fn drop(&mut self) {
        // A file that stays is removed at the next start.
        if !self.is_recorded.load(SeqCst) {
            drop(fs::remove_file(&self.path));
        }
    }
}

impl TensorWriter {
    pub(super) fn new(path: PathBuf, open: File, length: u64) -> Result<Self> {
        let writer = Self { file: TensorFile::at(path, false), open, unsynced_bytes: 0.into() };
        writer.open.set_len(length).map_err(|error| unwritable(&writer.file.path, error))?;
        Ok(writer)
    }

    pub fn write(&self, position: u64, bytes: &[u8]) -> Result<()> {
        self.open.write_all_at(bytes, position).map_err(|error| unwritable(&self.file.path, error))
    }

    pub fn note_written(&self, bytes: u64) -> Result<()> {
        if self.unsynced_bytes.fetch_add(bytes, SeqCst) + bytes < SYNC_BYTES {
            return Ok(());
        }
        self.unsynced_bytes.store(0, SeqCst);
        self.sync()
    }

    pub fn finish(&self) -> Result<Arc<TensorFile>> {
        self.sync().map(|()| self.file.clone())
    }

    fn sync(&self) -> Result<()> {
        self.open.sync_data().map_err(|error| unwritable(&self.file.path, error))?;
        let _ = fadvise(&self.open, 0, None, Advice::DontNeed);
        Ok(())
    }
}

pub(super) fn name_of(path: &Path) -> String {
    printable(&path.file_name().unwrap_or_default().to_string_lossy())
}

/// Makes the error that ends a lease whose file is beyond use, and logs it with the whole path.
pub(super) fn damaged(path: &Path, how: impl std::fmt::Display) -> Error {
    tracing::error!("{} is damaged ({how}), so its lease is lost", printable(&path.to_string_lossy()));
    Reason::LeaseExpired.error(format!("the server's state file {} is damaged ({how})", name_of(path)))
}

/// Only a file that is missing or too short is given up. Another failure, such as too many open files, may pass.
pub(super) fn unreadable(path: &Path, error: io::Error) -> Error {
    match error.kind() {
        ErrorKind::NotFound => damaged(path, "it is missing"),
        ErrorKind::UnexpectedEof => damaged(path, "it is cut short"),
        _ => Reason::DeviceUnavailable.error(format!(
            "the server cannot read its state file {} ({error}); tell its admin",
            name_of(path)
        )),
    }
}

pub(super) fn unwritable(path: &Path, error: impl std::fmt::Display) -> Error {
    Reason::DeviceUnavailable
        .error(format!("the state folder did not take the file {} ({error})", name_of(path)))
}

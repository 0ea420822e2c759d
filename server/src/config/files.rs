//! Replaces the files that an admin keeps.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};

/// Who may read a file that is written.
#[derive(Clone, Copy)]
pub enum Readers {
    Anyone,
    /// A new file is its owner's alone, and one that is replaced keeps its mode.
    AsBefore,
    /// This is like `AsBefore`, except that a mode which lets in every account is not kept.
    Few,
}

/// Writes a file atomically. One that is replaced keeps its owner, so that the server can still read it.
pub fn write_whole(path: &Path, bytes: &[u8], readers: Readers) -> Result<()> {
    let write = || {
        let path = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
        let old = path.metadata().ok();
        let keeps_owner = match &old {
            Some(old) => fchown(&file, Some(old.uid()), Some(old.gid())).is_ok(),
            None => false,
        };
        let mode = match (readers, old.map(|old| old.mode())) {
            (Readers::Anyone, None) => 0o644,
            (Readers::Anyone | Readers::AsBefore, Some(mode)) => mode,
            (Readers::Few, Some(mode)) if keeps_owner && mode & 0o007 == 0 => mode,
            (Readers::AsBefore | Readers::Few, _) => 0o600,
        };
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        file.write_all(bytes).and_then(|()| file.as_file().sync_all())?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// Keeps other commands from changing the folder's files until the result is dropped. The lock is on the
/// folder, since a lock on a file is lost when the file is replaced.
pub fn lock_folder(folder: &Path) -> Result<fs::File> {
    let lock = || {
        let opened = fs::File::open(folder)?;
        opened.lock().map(|()| opened)
    };
    lock().with_context(|| format!("cannot open the folder {}", folder.display()))
}

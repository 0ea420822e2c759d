//! Changes the file of saved logins.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use telegpu_client::login::SavedLogins;

/// Applies a change while holding a lock, so that no other edit comes between reading and writing.
pub fn edit<T>(change: impl FnOnce(&mut SavedLogins) -> T) -> Result<T> {
    let path = SavedLogins::path().context("there is no home folder to save logins in; set HOME")?;
    let unwritable = || format!("cannot write {}", path.display());
    let _lock = lock_beside(&path).with_context(unwritable)?;
    let mut saved = SavedLogins::load()?;
    let outcome = change(&mut saved);
    let real_path = path.canonicalize().unwrap_or_else(|_| path.clone());
    write(&saved, &real_path).with_context(unwritable)?;
    Ok(outcome)
}

/// Only its owner can read the file, and it appears whole or not at all.
fn write(saved: &SavedLogins, path: &Path) -> io::Result<()> {
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name(""))?;
    writeln!(file, "{}", saved.to_json()?)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}

/// The file itself is replaced by each edit, so another file beside it holds the lock.
fn lock_beside(path: &Path) -> io::Result<File> {
    fs::create_dir_all(path.with_file_name(""))?;
    let file = File::create(path.with_extension("lock"))?;
    file.lock()?;
    Ok(file)
}

//! A file that appears whole or not at all.

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use same_file::Handle;
use tempfile::NamedTempFile;

use crate::messages::UsageError;
use crate::names::split_name;

/// This is held while `write` has a temporary file, so that an interrupt can wait and leave none behind.
pub static WRITING: Mutex<()> = Mutex::new(());

pub struct AtomicFile(PathBuf);

impl AtomicFile {
    /// Checks that the file can be written, so that a mistake shows before the work is done.
    pub fn prepare(name: &str) -> Result<Self> {
        // A link is written through, not replaced.
        let path = Path::new(name).canonicalize().unwrap_or_else(|_| name.into());
        ensure!(
            path.symlink_metadata().map_or(true, |found| found.is_file()),
            "cannot write {name}: it is not a plain file; pick another name"
        );
        temporary_beside(&path).with_context(|| format!("cannot write {name}"))?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Refuses to replace the file of an input, by whatever path it is named. `source` is `FILE`, `FILE:NAME` or `-`.
    pub fn refuse_overwriting(&self, source: &str) -> Result<()> {
        let (path, _) = split_name(source);
        let input = match path {
            "-" => Handle::stdin().ok(),
            // Opening a named pipe would wait for its writer, and then cut it off.
            _ => Path::new(path).is_file().then(|| Handle::from_path(path).ok()).flatten(),
        };
        ensure!(
            input.is_none() || input != Handle::from_path(&self.0).ok(),
            UsageError(format!(
                "the output {} is also the input {source}, and all that it holds would be lost; name another file with -o",
                self.0.display()
            ))
        );
        Ok(())
    }

    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        replace(&self.0, fill).with_context(|| format!("cannot write {}", self.0.display()))
    }

    /// Writes the file as `write` does. Dropping the future leaves no temporary file behind.
    pub async fn write_async(&self, fill: impl AsyncFnOnce(File) -> Result<()>) -> Result<()> {
        let written = async {
            let temporary = temporary_beside(&self.0)?;
            fill(temporary.as_file().try_clone()?).await?;
            put_in_place(temporary, &self.0)
        };
        written.await.with_context(|| format!("cannot write {}", self.0.display()))
    }
}

fn replace(path: &Path, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
    let _writing = WRITING.lock();
    let temporary = temporary_beside(path)?;
    let mut file = BufWriter::new(temporary.as_file());
    fill(&mut file)?;
    file.flush()?;
    drop(file);
    put_in_place(temporary, path)
}

fn put_in_place(temporary: NamedTempFile, path: &Path) -> Result<()> {
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(path).map(drop).map_err(|failure| failure.error)?)
}

/// Makes an empty file with the permissions of the one that it will replace, or else with those of any new file.
fn temporary_beside(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut builder = tempfile::Builder::new();
    builder.prefix(".telegpu-");
    let Ok(replaced) = path.metadata() else {
        return Ok(builder.make_in(folder, |path| File::create_new(path))?);
    };
    // A rename asks only for the folder's permission, and root may open any file, so both are checked here.
    ensure!(
        !replaced.permissions().readonly() && File::options().write(true).open(path).is_ok(),
        "it is read-only; pick another name, or make it writable"
    );
    // It starts out private, since whoever opens it while it is not could read what is written later.
    let temporary = builder.tempfile_in(folder)?;
    copy_access(&replaced, temporary.as_file())?;
    Ok(temporary)
}

#[cfg(unix)]
fn copy_access(replaced: &Metadata, file: &File) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    // Only root may give a file away, and others only to a group of their own.
    let has_group = fchown(file, Some(replaced.uid()), Some(replaced.gid()))
        .or_else(|_| fchown(file, None, Some(replaced.gid())))
        .is_ok();
    // What one group was allowed must not pass to another.
    let mode = replaced.mode() & if has_group { 0o777 } else { 0o707 };
    file.set_permissions(PermissionsExt::from_mode(mode))
}

#[cfg(not(unix))]
fn copy_access(replaced: &Metadata, file: &File) -> io::Result<()> {
    file.set_permissions(replaced.permissions())
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};

    use super::*;

    #[tokio::test]
    async fn a_replacement_has_the_old_mode_before_it_holds_data() {
        let old = NamedTempFile::new().unwrap();
        let whole = AtomicFile::prepare(old.path().to_str().unwrap()).unwrap();
        for mode in [0o600, 0o640] {
            std::fs::set_permissions(old.path(), PermissionsExt::from_mode(mode)).unwrap();
            let check = |file: &File| {
                assert_eq!(file.metadata()?.mode() & 0o777, mode);
                Ok(())
            };
            whole.write(|file| check(file.get_ref())).unwrap();
            whole.write_async(async |file| check(&file)).await.unwrap();
            check(&File::open(old.path()).unwrap()).unwrap();
        }
    }
}

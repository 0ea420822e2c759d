//! A file that appears whole or not at all.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

/// Held while `write` has a temporary file, so that an interrupt can wait and leave none behind.
pub static WRITING: Mutex<()> = Mutex::new(());

pub struct WholeFile(PathBuf);

impl WholeFile {
    /// Finds out now, before the work is done, whether it can be written.
    pub fn prepare(name: &str) -> Result<Self> {
        // A link is written through, not replaced.
        let path = Path::new(name).canonicalize().unwrap_or_else(|_| name.into());
        ensure!(
            !path.exists() || path.is_file(),
            "cannot write {name}: it is not a plain file; pick another name"
        );
        temporary_beside(&path).with_context(|| format!("cannot write {name}"))?;
        Ok(Self(path))
    }

    pub fn write(&self, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
        replace(&self.0, fill).with_context(|| format!("cannot write {}", self.0.display()))
    }

    /// Dropping the future leaves nothing behind.
    pub async fn write_later(&self, fill: impl AsyncFnOnce(File) -> Result<()>) -> Result<()> {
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
    if let Ok(replaced) = path.metadata() {
        temporary.as_file().set_permissions(replaced.permissions())?;
    }
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(path).map(drop).map_err(|failure| failure.error)?)
}

/// With the permissions of any new file, not the private ones of a temporary one.
fn temporary_beside(path: &Path) -> std::io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new().prefix(".telegpu-").make_in(folder, |path| File::create_new(path))
}

//! Where results go. A file appears whole or not at all.

use std::io::{BufWriter, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, bail, ensure};
use telegpu_graph::HostTensor;
use tempfile::NamedTempFile;

use super::{npy, safetensors, text};
use crate::WrongCall;

/// Held while a temporary file exists, so that an interrupt can wait and leave none behind.
pub static WRITING: Mutex<()> = Mutex::new(());

pub enum Destination {
    Stdout,
    File(PathBuf, Format),
}

pub enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Destination {
    /// Finds out now, before the work is done, whether that many results can be written there.
    pub fn prepare(output: Option<&str>, results: usize) -> Result<Self> {
        let Some(output) = output.filter(|&output| output != "-") else { return Ok(Self::Stdout) };
        let format = match Path::new(output).extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("npy") if results > 1 => bail!(WrongCall(format!(
                "{output} can hold one tensor, and there are {results}; use .npz or .safetensors"
            ))),
            Some("npy") => Format::Npy,
            Some("npz") => Format::Npz,
            Some("safetensors") => Format::Safetensors,
            _ => bail!(WrongCall(format!(
                "{output} must end in .npy, .npz or .safetensors; without -o, text goes to stdout"
            ))),
        };
        // A link is written through, not replaced.
        let path = Path::new(output).canonicalize().unwrap_or_else(|_| output.into());
        ensure!(
            !path.exists() || path.is_file(),
            "cannot write {output}: it is not a plain file; pick another name"
        );
        temporary_beside(&path).with_context(|| format!("cannot write {output}"))?;
        Ok(Self::File(path, format))
    }

    pub fn write(self, tensors: &[(&str, &HostTensor)]) -> Result<()> {
        match self {
            Self::Stdout => Ok(text::write(
                BufWriter::new(std::io::stdout().lock()),
                tensors,
                std::io::stdout().is_terminal(),
            )?),
            Self::File(path, format) => {
                write_file(&path, format, tensors).with_context(|| format!("cannot write {}", path.display()))
            }
        }
    }
}

fn write_file(path: &Path, format: Format, tensors: &[(&str, &HostTensor)]) -> Result<()> {
    let _writing = WRITING.lock();
    let temporary = temporary_beside(path)?;
    let mut file = BufWriter::new(temporary.as_file());
    match format {
        Format::Npy => npy::write(&mut file, tensors[0].1)?,
        Format::Npz => npy::write_archive(&mut file, tensors)?,
        Format::Safetensors => safetensors::write(&mut file, tensors)?,
    }
    file.flush()?;
    drop(file);
    if let Ok(replaced) = path.metadata() {
        temporary.as_file().set_permissions(replaced.permissions())?;
    }
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(path).map(drop).map_err(|failure| failure.error)?)
}

/// With the permissions of any new file, not the private ones of a temporary one.
fn temporary_beside(path: &Path) -> std::io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new().prefix(".telegpu-").make_in(folder, |path| std::fs::File::create_new(path))
}

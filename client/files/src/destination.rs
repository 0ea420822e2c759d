//! Where tensors go.

use std::fs::File;
use std::io::{BufWriter, Cursor, IsTerminal, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};
use parking_lot::Mutex;
use telegpu_graph::{HostTensor, Reason, TensorSpec};

use crate::atomic_file::AtomicFile;
use crate::content::start_of;
use crate::messages::UsageError;
use crate::stored::HELD_WHOLE_BYTES;
use crate::{matrix_market, npy, safetensors, text};

#[derive(Args)]
pub struct Output {
    /// A .npy, .npz, .safetensors, .csv, .tsv, .txt or .mtx file, or - for stdout [default: a preview on stdout]
    #[arg(short = 'o', long = "output", value_name = "OUT", value_hint = clap::ValueHint::FilePath)]
    path: Option<String>,
    /// OUT's format [default: its extension, or txt for -]
    #[arg(long, requires = "path")]
    format: Option<Format>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    Npy,
    Npz,
    Safetensors,
    Csv,
    Tsv,
    Txt,
    Mtx,
}

pub enum Destination {
    Preview,
    Stdout(Format),
    File(AtomicFile, Format),
}

/// Writes the pieces of a tensor behind a file's header, in any order and from any thread.
pub struct PieceWriter {
    file: Mutex<File>,
    header_bytes: u64,
}

impl PieceWriter {
    /// `offset` counts from the tensor's first byte.
    pub fn write_at(&self, offset: u64, piece: &[u8]) -> telegpu_graph::Result<()> {
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(self.header_bytes + offset))
            .and_then(|_| file.write_all(piece))
            .map_err(|error| Reason::TransferIncomplete.error(error.to_string()))
    }
}

impl Output {
    /// Checks that the output can be written, so that a mistake shows before the work is done.
    pub fn prepare(&self) -> Result<Destination> {
        let Some(path) = self.path.as_deref() else { return Ok(Destination::Preview) };
        if path == "-" {
            let format = self.format.unwrap_or(Format::Txt);
            let is_binary = matches!(format, Format::Npy | Format::Npz | Format::Safetensors);
            ensure!(
                !is_binary || !std::io::stdout().is_terminal(),
                UsageError("that format is not for a terminal; redirect stdout, or name a file".into())
            );
            return Ok(Destination::Stdout(format));
        }
        let extension = Path::new(path).extension().unwrap_or_default().to_string_lossy();
        let format = self.format.or(Format::from_str(&extension, true).ok()).ok_or_else(|| {
            UsageError(format!(
                "{path} must end in .npy, .npz, .safetensors, .csv, .tsv, .txt or .mtx, or have a --format"
            ))
        })?;
        Ok(Destination::File(AtomicFile::prepare(path)?, format))
    }
}

impl Destination {
    /// Refuses to replace a file that the command reads. A `.npy` file may be updated, as it holds nothing else.
    pub fn refuse_overwriting<'a>(&self, sources: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let Self::File(file, format) = self else { return Ok(()) };
        let is_npy = |old: File| start_of(&old).is_ok_and(|start| start.starts_with(npy::MAGIC));
        if *format == Format::Npy && File::open(file.path()).is_ok_and(is_npy) {
            return Ok(());
        }
        sources.into_iter().try_for_each(|source| file.refuse_overwriting(source))
    }

    pub fn check_fit(&self, results: &[TensorSpec]) -> Result<()> {
        let (Self::Stdout(format) | Self::File(_, format)) = self else { return Ok(()) };
        let holds_several = matches!(format, Format::Npz | Format::Safetensors | Format::Txt);
        let count = results.len();
        ensure!(
            holds_several || count == 1,
            UsageError(format!(
                "that format can hold one tensor, and there are {count}; use .npz or .safetensors"
            ))
        );
        ensure!(
            holds_several || *format == Format::Npy || results[0].shape().len() <= 2,
            UsageError(format!(
                "that format holds a matrix, and the result is {}; use .npy or .safetensors",
                results[0]
            ))
        );
        Ok(())
    }

    /// Gives what goes before the bytes of a tensor that is too large to hold, if it can be written as it arrives.
    pub fn header_for_streaming(&self, name: &str, spec: &TensorSpec) -> Option<Vec<u8>> {
        match self {
            _ if spec.bytes() <= HELD_WHOLE_BYTES => None,
            Self::File(_, Format::Npy) => npy::header(spec),
            Self::File(_, Format::Safetensors) => safetensors::header(&[(name, spec)]).ok(),
            _ => None,
        }
    }

    /// Writes the header, and lets `fill` write the values. The file appears only if that succeeds.
    pub async fn stream(
        &self,
        header: Vec<u8>,
        fill: impl AsyncFnOnce(PieceWriter) -> Result<()>,
    ) -> Result<()> {
        let Self::File(target, _) = self else { anyhow::bail!("only a file can be written out of order") };
        target
            .write_async(async |mut file| {
                file.write_all(&header)?;
                fill(PieceWriter { file: Mutex::new(file), header_bytes: header.len() as u64 }).await
            })
            .await
    }

    pub fn write(&self, tensors: &[(&str, &HostTensor)]) -> Result<()> {
        let mut stdout = BufWriter::new(std::io::stdout().lock());
        match self {
            Self::Preview => text::preview(&mut stdout, tensors)?,
            Self::Stdout(format) => format.write(&mut stdout, tensors)?,
            Self::File(file, Format::Npz) => file.write(|file| npy::write_archive(file, tensors))?,
            Self::File(file, format) => file.write(|file| format.write(file, tensors))?,
        }
        Ok(stdout.flush()?)
    }
}

impl Format {
    fn write(self, mut out: impl Write, tensors: &[(&str, &HostTensor)]) -> Result<()> {
        match self {
            Self::Npy => npy::write(out, tensors[0].1)?,
            Self::Npz => {
                let mut archive = Cursor::new(Vec::new());
                npy::write_archive(&mut archive, tensors)?;
                out.write_all(archive.get_ref())?;
            }
            Self::Safetensors => safetensors::write(out, tensors)?,
            Self::Csv => text::write(out, tensors, ',')?,
            Self::Tsv => text::write(out, tensors, '\t')?,
            Self::Txt => text::write(out, tensors, ' ')?,
            Self::Mtx => matrix_market::write(out, tensors[0].1)?,
        }
        Ok(())
    }
}

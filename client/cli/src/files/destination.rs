//! Where tensors go.

use std::io::{BufWriter, IsTerminal};
use std::path::Path;

use anyhow::{Result, bail};
use telegpu_graph::HostTensor;

use super::{WholeFile, npy, safetensors, text};
use crate::WrongCall;

pub enum Destination {
    Stdout,
    File(WholeFile, Format),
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
        Ok(Self::File(WholeFile::prepare(output)?, format))
    }

    pub fn write(self, tensors: &[(&str, &HostTensor)]) -> Result<()> {
        match self {
            Self::Stdout => Ok(text::write(
                BufWriter::new(std::io::stdout().lock()),
                tensors,
                std::io::stdout().is_terminal(),
            )?),
            Self::File(file, format) => file.write(|file| match format {
                Format::Npy => npy::write(file, tensors[0].1),
                Format::Npz => npy::write_archive(file, tensors),
                Format::Safetensors => safetensors::write(file, tensors),
            }),
        }
    }
}

//! Tensors in files.

mod destination;
mod npy;
mod safetensors;
mod text;
mod whole;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use telegpu_graph::{DType, HostTensor, Size};

pub use destination::Destination;
pub use whole::{WRITING, WholeFile};

/// Reads `FILE` or `FILE:NAME`. The format is told by the content. `wanted` names the type of raw bytes.
pub fn read(source: &str, wanted: Option<DType>) -> Result<HostTensor> {
    let (path, name) = split_name(source);
    read_file(path, name, wanted).with_context(|| path.to_owned())
}

/// Paths and tensor names may both hold colons, so the longest prefix that is a file wins.
fn split_name(source: &str) -> (&str, Option<&str>) {
    let splits = source.rmatch_indices(':').map(|(at, _)| (&source[..at], Some(&source[at + 1..])));
    [(source, None)]
        .into_iter()
        .chain(splits)
        .find(|(path, _)| Path::new(path).exists())
        .unwrap_or((source, None))
}

fn read_file(path: &str, name: Option<&str>, wanted: Option<DType>) -> Result<HostTensor> {
    let mut file = BufReader::new(File::open(path)?);
    match file.fill_buf()? {
        [] => bail!("the file is empty; save it again"),
        start if start.starts_with(npy::MAGIC) => {
            ensure!(
                name.is_none(),
                "a .npy file holds one tensor, with no name; leave out the colon and what follows"
            );
            npy::read(file, wanted)
        }
        start if start.starts_with(b"version https://git-lfs") => {
            bail!("this is a Git LFS pointer, not the data; run `git lfs pull`")
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => safetensors::read(file, name),
        _ => bail!(
            "this is neither a .npy nor a .safetensors file; convert it with numpy.save or safetensors' save_file"
        ),
    }
}

/// Memory grows only with the bytes that are there, whatever a header claims.
fn read_exactly(file: impl Read, length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(length).read_to_end(&mut bytes)?;
    let found = bytes.len() as u64;
    ensure!(
        found == length,
        "the file is cut short: it has {found} of {length} bytes ({}); copy or save it again",
        Size(length)
    );
    Ok(bytes)
}

//! Opens a tensor file of any format.

use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};
use telegpu_graph::{DType, HostTensor};

use crate::content::start_of;
use crate::convert::{Rounding, convert};
use crate::hints::Hints;
use crate::messages::UsageError;
use crate::names::split_name;
use crate::request::Request;
use crate::stored::StoredTensor;
use crate::{archive, foreign, matrix_market, npy, safetensors, table};

/// Finds the tensor in `FILE`, `FILE:NAME` or `-`. The format is told by the content.
pub fn open(source: &str, wanted: Option<DType>, hints: &Hints) -> Result<StoredTensor> {
    let (path, name) = split_name(source);
    let request = Request { path, name, wanted, hints };
    seekable(path)
        .and_then(|file| read_by_content(file, &request))
        .with_context(|| request.label().to_owned())
}

/// Reads the tensor whole, in the wanted type if there is one.
pub fn read(source: &str, wanted: Option<DType>, hints: &Hints) -> Result<HostTensor> {
    let stored = open(source, wanted, hints)?;
    let dtype = wanted.unwrap_or(stored.own_dtype());
    let converted = stored.load().and_then(|values| Ok(convert(&values, dtype, Rounding::Any)?));
    converted.with_context(|| source.to_owned())
}

/// A pipe is copied to a temporary file, and so is then read like any other.
fn seekable(path: &str) -> Result<File> {
    static HAS_READ_STDIN: AtomicBool = AtomicBool::new(false);
    if path == "-" {
        ensure!(
            !HAS_READ_STDIN.swap(true, Relaxed),
            UsageError("it can be read only once; name a file for the other".into())
        );
        return archive::spool(std::io::stdin().lock());
    }
    let file = File::open(path)?;
    ensure!(!file.metadata()?.is_dir(), "this is a folder; name a file in it");
    if file.metadata()?.is_file() { Ok(file) } else { archive::spool(file) }
}

fn read_by_content(file: File, request: &Request) -> Result<StoredTensor> {
    let is_gzip =
        start_of(&file)?.starts_with(archive::GZIP_MAGIC) && !safetensors::starts(&start_of(&file)?);
    let file = if is_gzip { archive::gunzip(file, request.hints.max_unpacked)? } else { file };
    let start = start_of(&file)?;
    ensure!(!start.is_empty(), "the file is empty; save it again");
    if safetensors::starts(&start) {
        return safetensors::read(file, request.name);
    }
    if archive::ZIP_MAGIC.iter().any(|magic| start.starts_with(magic)) {
        return npy::read(archive::member(file, request)?, request);
    }
    foreign::refuse(&start)?;
    ensure!(
        request.name.is_none(),
        "it holds one tensor, with no name; leave out the colon and what follows"
    );
    if start.starts_with(npy::MAGIC) {
        return npy::read(file, request);
    }

    if matrix_market::starts(&file)? {
        return Ok(StoredTensor::of_matrix(matrix_market::read(&file, request.hints.max_unpacked)?));
    }
    Ok(StoredTensor::of_table(table::read(&file, request)?))
}

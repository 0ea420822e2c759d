//! Checks of a file's content that several formats need.

use std::fs::File;
use std::io::{Read, Seek};

use anyhow::{Result, ensure};
use telegpu_graph::Size;

/// This many bytes are enough to tell any format.
const START_BYTES: u64 = 1024;

/// Gives the first bytes of a file, and leaves the file at its start.
pub fn start_of(mut file: &File) -> Result<Vec<u8>> {
    let mut start = Vec::new();
    file.rewind()?;
    file.take(START_BYTES).read_to_end(&mut start)?;
    file.rewind()?;
    Ok(start)
}

pub fn check_length(found: u64, length: u64) -> Result<()> {
    ensure!(
        found >= length,
        "the file is cut short: it has {found} of {length} bytes ({}); copy or save it again",
        Size(length)
    );
    Ok(())
}

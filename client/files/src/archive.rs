//! gzip and `.npz`, unpacked into temporary files so that memory does not grow with them.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;
use telegpu_graph::Size;
use zip::{CompressionMethod, ZipArchive};

use crate::foreign;
use crate::names::pick;
use crate::request::Request;

pub const GZIP_MAGIC: &[u8] = b"\x1F\x8B\x08";
/// An empty zip archive starts with other bytes than one with members.
pub const ZIP_MAGIC: [&[u8]; 2] = [b"PK\x03\x04", b"PK\x05\x06"];
const DAMAGED: &str = "the archive is damaged or cut short; copy or save it again";
const NO_ROOM: &str = "cannot keep a temporary copy; set TMPDIR to a folder with room";

pub fn spool(mut source: impl Read) -> Result<File> {
    let mut copy = tempfile::tempfile().context(NO_ROOM)?;
    io::copy(&mut source, &mut copy).map_err(|error| {
        let is_damage = matches!(
            error.kind(),
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput | io::ErrorKind::UnexpectedEof
        );
        anyhow::Error::new(error).context(if is_damage { DAMAGED } else { NO_ROOM })
    })?;
    copy.rewind()?;
    Ok(copy)
}

pub fn check_unpacked(bytes: u64, limit: u64) -> Result<()> {
    ensure!(bytes <= limit, "it unpacks to more than {}; if you trust it, raise --max-unpacked", Size(limit));
    Ok(())
}

pub fn gunzip(mut file: File, limit: u64) -> Result<File> {
    // gzip does not say how large it is, so a first pass counts, and keeps nothing.
    let mut counted = MultiGzDecoder::new(BufReader::new(&file)).take(limit.saturating_add(1));
    check_unpacked(io::copy(&mut counted, &mut io::sink()).context(DAMAGED)?, limit)?;
    file.rewind()?;
    spool(MultiGzDecoder::new(BufReader::new(file)))
}

/// Unpacks the `.npy` file that the request names.
pub fn member(file: File, request: &Request) -> Result<File> {
    let mut archive = ZipArchive::new(BufReader::new(file)).context(DAMAGED)?;
    let members = Vec::from_iter(archive.file_names().map(str::to_owned));
    foreign::refuse_archive(&members, request.name.is_some())?;
    let name = pick(members.iter().filter_map(|member| member.strip_suffix(".npy")).collect(), request.name)?;
    let member = archive.by_name(&format!("{name}.npy")).context("save it again with numpy.savez")?;
    let size = member.size();
    if member.compression() != CompressionMethod::Stored {
        check_unpacked(size, request.hints.max_unpacked)?;
    }
    // One byte more than the size is asked for, since the member's checksum is only checked at its end.
    let copy = spool(member.take(size.saturating_add(1)))?;
    ensure!(copy.metadata()?.len() == size, DAMAGED);
    Ok(copy)
}

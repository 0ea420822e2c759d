//! Reads the small files of a model's folder.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use serde::de::DeserializeOwned;
use telegpu_graph::{Error, Quoted, Reason, Result, Size, refuse};

/// The largest tokenizers have about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;
/// A clone without Git LFS has a note that starts like this in place of each large file.
pub const LFS_POINTER: &str = "version https://git-lfs";

pub fn unreadable(path: &Path, error: io::Error) -> Error {
    Reason::InvalidRequest.error(format!(
        "cannot read {}: {error}; download it again, or let the server's account read it",
        path.display()
    ))
}

pub fn not_downloaded(path: &Path) -> Error {
    Reason::InvalidRequest
        .error(format!("{} is only a pointer of Git LFS; get the folder with `hf download`", path.display()))
}

pub fn open(path: &Path) -> Result<File> {
    // Opening a pipe would wait for ever.
    if !path.metadata().map_err(|error| unreadable(path, error))?.is_file() {
        refuse!(InvalidRequest, "{} is no plain file; download it again", path.display());
    }
    File::open(path).map_err(|error| unreadable(path, error))
}

/// Returns whether anything is at the path. A dangling link counts, so that reading it says what is wrong.
pub fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(path, error))?;
    if bytes.len() as u64 > MAX_TEXT_BYTES {
        let limit = Size(MAX_TEXT_BYTES);
        refuse!(LimitExceeded, "{} is larger than {limit}; check that it is the right file", path.display());
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if is_malformed {
        refuse!(InvalidRequest, "{} is not text in UTF-8; save it as that", path.display());
    }
    if text.starts_with(LFS_POINTER) {
        return Err(not_downloaded(path));
    }
    Ok(text.into_owned())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        Reason::InvalidRequest.error(format!("{}: {error}; correct it, or download it again", path.display()))
    })
}

pub fn read_json_or_default<T: DeserializeOwned + Default>(path: &Path) -> Result<T> {
    if exists(path) { read_json(path) } else { Ok(T::default()) }
}

/// Finds what one of the folder's files names. It may be a link, as all files in the hub's own cache are.
pub fn below(folder: &Path, name: &str) -> Result<PathBuf> {
    let stays_inside = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    if !Path::new(name).components().all(stays_inside) {
        refuse!(InvalidRequest, "the path {} leads out of the model's folder; move it inside", Quoted(name));
    }
    Ok(folder.join(name))
}

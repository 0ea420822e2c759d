//! Parses the values of settings, such as sizes, times and lists of devices.

use std::collections::BTreeSet;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;

/// Tensor bytes travel in pieces of this size, through the arena and in downloads.
pub const CHUNK_BYTES: u64 = 1 << 20;

const MAX_DEVICES: u32 = 64;

pub fn socket_address(text: &str) -> Result<SocketAddr, String> {
    let mut addresses = text
        .to_socket_addrs()
        .map_err(|error| format!("{error}; write HOST:PORT, such as 127.0.0.1:7171"))?;
    addresses.next().ok_or_else(|| "the name has no address".to_owned())
}

pub fn folder(text: &str) -> Result<PathBuf, String> {
    folder_of("NVIDIA's libraries", Path::new(text))
}

pub fn model_folder(path: &Path) -> Result<PathBuf, String> {
    folder_of("NAME.onnx or NAME/VERSION/model.onnx", path)
}

fn folder_of(contents: &str, path: &Path) -> Result<PathBuf, String> {
    path.read_dir()
        .map(|_| path.to_owned())
        .map_err(|error| format!("{error}; name a folder that holds {contents}"))
}

pub fn target(text: &str) -> Result<i32, String> {
    let number = text.strip_prefix("sm_").unwrap_or(text).parse().ok();
    number
        .filter(|number| (50..1000).contains(number))
        .ok_or_else(|| "write a target such as sm_86".to_owned())
}

pub fn size(text: &str) -> Result<u64, String> {
    match text.parse() {
        // A small number without a unit is refused, since nobody who writes 8 means 8 bytes.
        Ok(ByteSize(bytes)) if bytes > 0 && (bytes >= CHUNK_BYTES || text.contains(char::is_alphabetic)) => {
            Ok(bytes)
        }
        _ => Err("write a size above 0 with its unit, such as 512MiB or 8GiB".to_owned()),
    }
}

pub fn size_or_zero(text: &str) -> Result<u64, String> {
    if text.parse() == Ok(ByteSize(0)) { Ok(0) } else { size(text) }
}

pub fn chunked_size(text: &str) -> Result<u64, String> {
    let is_usable = |bytes: &u64| (2 * CHUNK_BYTES..1 << 32).contains(bytes);
    size(text).ok().filter(is_usable).ok_or_else(|| "write a size from 2MiB to below 4GiB".to_owned())
}

pub fn time(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let time = humantime::parse_duration(text).ok().filter(|&time| time <= YEAR);
    time.ok_or_else(|| "write a time of up to a year with its unit, such as 500ms, 30s or 5m".to_owned())
}

pub fn time_limit(text: &str) -> Result<Duration, String> {
    Some(time(text)?)
        .filter(|time| time.as_millis() > 0)
        .ok_or_else(|| "write a time of 1ms or more".to_owned())
}

pub fn device_list(text: &str) -> Result<BTreeSet<u32>, String> {
    let index = |text: &str| text.trim().parse().ok().filter(|&index| index < MAX_DEVICES);
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(index(first)?..=index(last)?).filter(|range| !range.is_empty())
    };
    match text.split(',').map(range).collect::<Option<Vec<_>>>() {
        Some(ranges) => Ok(ranges.into_iter().flatten().collect()),
        None => Err(format!("write numbers below {MAX_DEVICES} and rising ranges, such as 0-5 or 0,2,4-5")),
    }
}

pub fn weight(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|weight| (0.01..=100.0).contains(weight))
        .ok_or_else(|| "write a weight from 0.01 to 100".to_owned())
}

/// Checks a user's name, which goes into logs, metrics' labels and file names without escaping.
pub fn user_name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|letter| letter.is_alphanumeric() || "._-@".contains(letter));
    let is_valid = is_plain && text.starts_with(char::is_alphanumeric) && text.chars().count() <= 64;
    is_valid.then(|| text.to_owned()).ok_or_else(|| {
        "a user's name has up to 64 letters, digits and . _ - @, and starts with a letter or digit".to_owned()
    })
}

/// Checks a server's name, which must be valid in an HTTP header and in a proxy's config.
pub fn server_name(text: &str) -> Result<String, String> {
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter));
    (is_plain && (1..=64).contains(&text.len()))
        .then(|| text.to_owned())
        .ok_or_else(|| "a server's name has up to 64 ASCII letters, digits and . _ -".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn device_lists_hold_numbers_and_ranges() {
        assert_eq!(device_list("4-5, 0,2,2"), Ok(BTreeSet::from([0, 2, 4, 5])));
        for wrong in ["", "5-0", "-1", "0,", "gpu0", "0-4000000000"] {
            assert!(device_list(wrong).is_err(), "{wrong}");
        }
    }
}

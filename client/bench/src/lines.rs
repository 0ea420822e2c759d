//! Text files with an entry on each line.

use std::io::Read;
use std::path::Path;

use telegpu_files::UsageError;
use telegpu_graph::Size;

const MAX_BYTES: u64 = 256 << 20;

/// Passes each line with its number to `take`, except for blank lines and comments. A file without entries is an error.
pub fn read(
    path: &Path,
    entry: &str,
    mut take: impl FnMut(usize, &str) -> Result<(), String>,
) -> Result<(), UsageError> {
    let wrong = |why: String| UsageError(format!("{}: {why}", path.display()));
    let text = text_of(path).map_err(wrong)?;
    let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
    let mut entries = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).peekable();
    if entries.peek().is_none() {
        return Err(wrong(format!("the file holds no {entry}; write one on each line")));
    }
    entries.try_for_each(|(number, line)| {
        take(number, line).map_err(|why| wrong(format!("line {number}: {why}")))
    })
}

pub fn text_of(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(format!("the file is larger than {}; shorten it", Size(MAX_BYTES)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err("the file is not UTF-8; save it so".to_owned()),
    }
}

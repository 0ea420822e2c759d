//! Reads a file of settings, with errors that name its lines.

use std::fmt::Display;
use std::fs;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;

const MAX_BYTES: u64 = 4 << 20;

pub struct TextFile {
    pub path: PathBuf,
    pub text: String,
}

impl TextFile {
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let name = path.display();
        fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "{name} is larger than 4 MiB; check that it is the right file"
        );
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!is_malformed, "{name} is not text in UTF-8; save it as that");
        Ok(Self { path: path.to_owned(), text: text.into_owned() })
    }

    /// Parses it as TOML.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let hint = if ["number", "must be quoted"].iter().any(|words| error.message().contains(words)) {
                "; put a size or a time in quotes, as in \"8GiB\""
            } else {
                ""
            };
            self.blame(
                error.span().unwrap_or_default(),
                format!("{}{hint}", error.message().trim().replace('\n', "; ")),
            )
        })
    }

    /// Makes an error for a place in the file. It names the line but does not quote it, as the line may hold a secret.
    pub fn blame(&self, place: Range<usize>, problem: impl Display) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(place.start).filter(|&byte| byte == b'\n').count();
        let problem = problem.to_string();
        // A token that was pasted in the wrong place must not reach the log.
        let problem =
            problem.split_once("tgpu_").map_or(problem.clone(), |(before, _)| format!("{before}tgpu_…\""));
        anyhow!("{}, line {line}: {problem}", self.path.display())
    }
}

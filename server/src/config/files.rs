//! Reading, watching and replacing the files that an admin keeps.

use std::fmt::Display;
use std::fs;
use std::io::{Read, Write};
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use telegpu_graph::printable;

const MAX_BYTES: u64 = 4 << 20;

pub struct TomlFile {
    pub path: PathBuf,
    pub text: String,
}

impl TomlFile {
    pub fn read(path: &Path) -> Result<Self> {
        let (mut bytes, name) = (Vec::new(), path.display());
        fs::File::open(path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "{name} is larger than 4 MiB; check that it is the right file"
        );
        let text = telegpu_graph::decode_text(&bytes)
            .with_context(|| format!("{name} is not text in UTF-8; save it as that"))?;
        Ok(Self { path: path.to_owned(), text })
    }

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

    /// It names the line, and does not quote it, as it may hold a secret.
    pub fn blame(&self, place: Range<usize>, problem: impl Display) -> anyhow::Error {
        let line = 1 + self.text.bytes().take(place.start).filter(|&byte| byte == b'\n').count();
        anyhow!("{}, line {line}: {problem}", self.path.display())
    }
}

/// Files that are loaded again when one of them changes. If that fails, what was loaded before stays.
pub struct Watched {
    paths: Vec<PathBuf>,
    stamps: Vec<Option<[i64; 4]>>,
    pub problem: Option<String>,
}

impl Watched {
    /// Make it before the first load, so that no change is missed.
    pub fn new(paths: impl IntoIterator<Item = PathBuf>) -> Self {
        let paths = Vec::from_iter(paths);
        Self { stamps: stamps(&paths), paths, problem: None }
    }

    pub fn reload_if_changed(&mut self, what: &str, load: impl FnOnce(&[PathBuf]) -> Result<()>) {
        let now = stamps(&self.paths);
        if std::mem::replace(&mut self.stamps, now) != self.stamps {
            self.problem = load(&self.paths).err().map(|error| printable(&format!("{error:#}")));
            match &self.problem {
                Some(problem) => tracing::error!("keeping the old {what}: {problem}"),
                None => tracing::info!("reloaded the {what}"),
            }
        }
    }
}

fn stamps(paths: &[PathBuf]) -> Vec<Option<[i64; 4]>> {
    let stamp = |file: fs::Metadata| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()];
    paths.iter().map(|path| path.metadata().ok().map(stamp)).collect()
}

/// The file appears whole or not at all. One that is replaced keeps its owner and mode, so that the server can still read it.
pub fn write_whole(path: &Path, bytes: &[u8], is_secret: bool) -> Result<()> {
    let write = || {
        let mut file = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
        let old = path.metadata().ok();
        old.iter().for_each(|old| drop(fchown(&file, Some(old.uid()), Some(old.gid()))));
        let fresh = fs::Permissions::from_mode(if is_secret { 0o600 } else { 0o644 });
        file.as_file().set_permissions(old.map_or(fresh, |old| old.permissions()))?;
        file.write_all(bytes).and_then(|()| file.as_file().sync_all())?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

//! Finding models and their versions in the `--models` folder.
//!
//! A caller's text is only compared with the names found there, and never becomes part of a path.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use telegpu_graph::{Quoted, Reason, Result, quoted_list, refuse};

const MODEL_FILE: &str = "model.onnx";
const CONFIG_FILE: &str = "model.toml";

pub struct Folder(pub Option<PathBuf>);

/// The files of one version.
pub struct Source {
    pub name: String,
    pub version: u64,
    pub model: PathBuf,
    pub config: Option<PathBuf>,
}

impl Folder {
    pub fn names(&self) -> Result<BTreeSet<String>> {
        Ok(self.scan()?.into_iter().map(|source| source.name).collect())
    }

    /// The lowest comes first.
    pub fn versions(&self, name: &str) -> Result<Vec<Source>> {
        if self.0.is_none() {
            refuse!(ModelNotFound, "the server has no folder of models; start it with --models DIR");
        }
        let (mut versions, others): (Vec<_>, Vec<_>) =
            self.scan()?.into_iter().partition(|source| source.name == name);
        if versions.is_empty() {
            refuse!(
                ModelNotFound,
                "the server's folder has no model {}, as NAME.onnx or NAME/VERSION/{MODEL_FILE}; it has {}",
                Quoted(name),
                quoted_list(BTreeSet::from_iter(others.iter().map(|source| source.name.as_str())))
            );
        }
        versions.sort_by_key(|source| source.version);
        if let Some([one, other]) = versions.windows(2).find(|pair| pair[0].version == pair[1].version) {
            let (version, one, other) = (one.version, one.model.display(), other.model.display());
            refuse!(
                InvalidRequest,
                "both {one} and {other} are version {version} of {}; remove one",
                Quoted(name)
            );
        }
        Ok(versions)
    }

    /// That version, else the highest.
    pub fn find(&self, name: &str, version: Option<u64>) -> Result<Source> {
        let versions = self.versions(name)?;
        let numbers = Vec::from_iter(versions.iter().map(|source| source.version.to_string())).join(", ");
        versions
            .into_iter()
            .rfind(|source| version.is_none_or(|version| source.version == version))
            .ok_or_else(|| {
                let (name, version) = (Quoted(name), version.unwrap_or_default());
                Reason::ModelNotFound
                    .error(format!("the folder has no version {version} of {name}; it has {numbers}"))
            })
    }

    fn scan(&self) -> Result<Vec<Source>> {
        let Some(folder) = &self.0 else { return Ok(Vec::new()) };
        let entries = entries(folder).map_err(|error| {
            Reason::ModelNotFound.error(format!("cannot read the folder of models: {error}"))
        })?;
        Ok(entries.iter().flat_map(|(name, path)| sources(name, path)).collect())
    }
}

/// Without hidden ones, such as a download's cache.
fn entries(folder: &Path) -> std::io::Result<Vec<(String, PathBuf)>> {
    let named = folder
        .read_dir()?
        .flatten()
        .filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())));
    Ok(named.filter(|(name, _)| !name.starts_with('.')).collect())
}

/// A model without a version's folder has version 1.
fn sources(entry: &str, path: &Path) -> Vec<Source> {
    // A link that leads nowhere counts, so that loading says what is wrong.
    let exists = |path: &PathBuf| path.symlink_metadata().is_ok();
    let source = |name: &str, version, model: PathBuf, configs: [PathBuf; 2]| {
        exists(&model).then(|| Source {
            name: name.to_owned(),
            version,
            model,
            config: configs.into_iter().find(exists),
        })
    };
    if !path.is_dir() {
        let Some((name, _)) =
            entry.rsplit_once('.').filter(|(_, ending)| ending.eq_ignore_ascii_case("onnx"))
        else {
            return Vec::new();
        };
        let configs = [path.with_extension("toml"), path.with_file_name(name).join(CONFIG_FILE)];
        return Vec::from_iter(source(name, 1, path.to_owned(), configs));
    }
    let numbered = entries(path)
        .unwrap_or_default()
        .into_iter()
        .filter_map(|(name, path)| Some((name.parse().ok()?, path)));
    let versions = [(1, path.to_owned())].into_iter().chain(numbered);
    versions
        .filter_map(|(version, folder)| {
            source(
                entry,
                version,
                folder.join(MODEL_FILE),
                [folder.join(CONFIG_FILE), path.join(CONFIG_FILE)],
            )
        })
        .collect()
}

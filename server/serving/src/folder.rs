//! Finds models and their versions in the `--models` folder.
//!
//! A caller's text is only compared with the names found there, and never becomes part of a path.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use telegpu_graph::{Error, Quoted, Reason, Result, quoted_list, refuse};
use telegpu_hub::HubFolder;

use crate::config::{ConfigFiles, TritonConfig, VersionPolicy, refusal};

const MODEL_FILE: &str = "model.onnx";
const CONFIG_FILE: &str = "model.toml";
const TRITON_FILE: &str = "config.pbtxt";

/// The file extensions of models in any format, so that one which is not ONNX gets a helpful error.
const MODEL_ENDINGS: [&str; 19] = [
    "ckpt",
    "engine",
    "gguf",
    "graphdef",
    "h5",
    "joblib",
    "keras",
    "msgpack",
    "onnx",
    "ort",
    "pb",
    "pkl",
    "plan",
    "pt",
    "pt2",
    "pth",
    "safetensors",
    "savedmodel",
    "tflite",
];
/// A file called `model` with one of these extensions only describes a model, and is not taken for one.
const TEXT_ENDINGS: [&str; 7] = ["json", "md", "pbtxt", "toml", "txt", "yaml", "yml"];

#[derive(Clone)]
pub struct Folder(pub Option<PathBuf>);

/// The files of one version of a model.
#[derive(Clone)]
pub struct ModelVersion {
    pub name: String,
    pub version: u64,
    /// The model, or why what lies in its place cannot be served.
    pub model: Result<Source>,
    pub config: ConfigFiles,
}

#[derive(Clone)]
pub enum Source {
    Onnx(PathBuf),
    /// A folder as the Hugging Face hub has it.
    Hub(PathBuf),
}

impl Source {
    fn path(&self) -> &Path {
        let (Self::Onnx(path) | Self::Hub(path)) = self;
        path
    }
}

impl ModelVersion {
    pub fn title(&self) -> String {
        format!("version {} of {}", self.version, Quoted(&self.name))
    }

    /// Of several files for one version, the one with the highest rank is served.
    fn rank(&self) -> u8 {
        match self.model {
            Ok(Source::Onnx(_)) => 2,
            Ok(Source::Hub(_)) => 1,
            Err(_) => 0,
        }
    }
}

/// The versions of one model.
pub struct Versions {
    /// The highest comes first, and there is at least one.
    all: Vec<ModelVersion>,
    /// An admin can still load a version by its number if the policy is broken.
    policy: Result<VersionPolicy>,
}

impl Versions {
    pub fn find(&self, version: u64) -> Result<&ModelVersion> {
        self.all.iter().find(|found| found.version == version).ok_or_else(|| {
            let name = Quoted(&self.all[0].name);
            let numbers =
                Vec::from_iter(self.all.iter().rev().map(|found| found.version.to_string())).join(", ");
            Reason::ModelNotFound
                .error(format!("{name}: the folder has no version {version}; it has {numbers}"))
        })
    }

    /// Returns those that the model's policy allows, and how many of them it wants served.
    pub fn allowed(&self) -> Result<(Vec<ModelVersion>, usize)> {
        let policy = self.policy.clone()?;
        if let VersionPolicy::These(pinned) = &policy {
            pinned.iter().try_for_each(|&version| self.find(version).map(drop))?;
        }
        let allowed = Vec::from_iter(self.all.iter().filter(|found| policy.allows(found.version)).cloned());
        if allowed.is_empty() {
            refuse!(
                InvalidRequest,
                "{}: its version policy lists no version; add one",
                Quoted(&self.all[0].name)
            );
        }
        Ok((allowed, policy.count()))
    }

    /// Returns those that should be served.
    pub fn wanted(&self) -> Result<Vec<ModelVersion>> {
        let (allowed, count) = self.allowed()?;
        Ok(allowed.into_iter().take(count).collect())
    }
}

impl Folder {
    pub fn names(&self) -> Result<BTreeSet<String>> {
        Ok(self.scan()?.into_iter().map(|found| found.name).collect())
    }

    pub fn versions(&self, name: &str) -> Result<Versions> {
        if self.0.is_none() {
            refuse!(ModelNotFound, "the server has no folder of models; start it with --models DIR");
        }
        let (mut versions, others): (Vec<_>, Vec<_>) =
            self.scan()?.into_iter().partition(|found| found.name == name);
        if versions.is_empty() {
            refuse!(
                ModelNotFound,
                "the server's folder has no model {}, as a folder from the hub, NAME.onnx or NAME/VERSION/{MODEL_FILE}; it has {}",
                Quoted(name),
                quoted_list(BTreeSet::from_iter(others.iter().map(|found| found.name.as_str())))
            );
        }
        versions.sort_by_key(|found| (found.version, std::cmp::Reverse(found.rank())));
        versions.dedup_by(|later, best| later.version == best.version && later.rank() < best.rank());
        for pair in versions.windows(2).filter(|pair| pair[0].version == pair[1].version) {
            if let (Ok(one), Ok(other)) = (&pair[0].model, &pair[1].model) {
                refuse!(
                    InvalidRequest,
                    "{}: both {} and {} are that version; remove one",
                    pair[0].title(),
                    one.path().display(),
                    other.path().display()
                );
            }
        }
        versions.reverse();
        let policy = versions[0].config.version_policy().map_err(|error| error.within(Quoted(name)));
        Ok(Versions { all: versions, policy })
    }

    fn scan(&self) -> Result<Vec<ModelVersion>> {
        let Some(folder) = &self.0 else { return Ok(Vec::new()) };
        let entries = entries(folder).map_err(|error| {
            Reason::ModelNotFound.error(format!("cannot read the folder of models: {error}"))
        })?;
        Ok(entries.iter().flat_map(|(name, path)| versions_in(name, path)).collect())
    }
}

/// Lists a folder's entries in the order of their names, without hidden ones such as a download's cache.
fn entries(folder: &Path) -> std::io::Result<Vec<(String, PathBuf)>> {
    let named = folder
        .read_dir()?
        .flatten()
        .map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()));
    let mut visible =
        Vec::from_iter(named.filter(|(name, _)| !name.starts_with('.') && name != "lost+found"));
    visible.sort();
    Ok(visible)
}

/// Returns whether anything is at the path. A dangling link counts, so that loading it says what is wrong.
fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Returns the model versions in one entry of the `--models` folder. A model without a numbered folder has version 1.
fn versions_in(entry: &str, path: &Path) -> Vec<ModelVersion> {
    let new_version =
        |name: &str, version, model, config| ModelVersion { name: name.to_owned(), version, model, config };
    let present = |path: PathBuf| exists(&path).then_some(path);
    if !path.exists() && !entry.contains('.') {
        let problem = format!("{} is a link that leads nowhere; mend it, or remove it", path.display());
        return vec![new_version(entry, 1, Err(Reason::InvalidRequest.error(problem)), Default::default())];
    }
    if !path.is_dir() {
        let Some((name, ending)) = entry.rsplit_once('.') else { return Vec::new() };
        let model = match ending.to_lowercase().as_str() {
            "onnx" => Ok(Source::Onnx(path.to_owned())),
            ending if MODEL_ENDINGS.contains(&ending) => Err(not_onnx(entry, &format!("{name}.onnx"))),
            _ => return Vec::new(),
        };
        let shared =
            present(path.with_extension("toml")).or(present(path.with_file_name(name).join(CONFIG_FILE)));
        return vec![new_version(name, 1, model, ConfigFiles { shared, ..Default::default() })];
    }
    let triton = present(path.join(TRITON_FILE)).map(|file| TritonConfig::read(&file).map(Arc::new));
    let (triton, problem) = match triton.transpose() {
        Ok(triton) => (triton, None),
        Err(error) => (None, Some(refusal(error))),
    };
    let file_name = triton.as_ref().and_then(|triton| triton.file_name.as_deref()).unwrap_or(MODEL_FILE);
    let shared = ConfigFiles { own: None, shared: present(path.join(CONFIG_FILE)), triton: triton.clone() };
    let version_in = |version, folder: &Path| {
        let own = present(folder.join(CONFIG_FILE)).filter(|_| folder != path);
        let model = model_in(folder, file_name)?;
        let model = problem.clone().map_or(model, Err);
        Some(new_version(entry, version, model, ConfigFiles { own, ..shared.clone() }))
    };
    let inside = entries(path).unwrap_or_default();
    let numbered = inside.iter().filter(|(_, folder)| !folder.is_file());
    let numbered = Vec::from_iter(numbered.filter_map(|(name, folder)| Some((name.parse().ok()?, folder))));
    let mut versions = Vec::new();
    let mut hollow = Vec::new();
    for (version, folder) in numbered {
        match version_in(version, folder) {
            Some(found) => versions.push(found),
            None => hollow.push(version),
        }
    }
    // Beside other versions, a folder without a model is a copy that failed, and must not pass for a rollout.
    if !versions.is_empty() {
        let lack = Reason::InvalidRequest
            .error(format!("its folder has no {file_name}; copy it again, or remove the folder"));
        versions.extend(
            hollow.into_iter().map(|version| new_version(entry, version, Err(lack.clone()), shared.clone())),
        );
    }
    let unnumbered =
        version_in(1, path).filter(|found| matches!(found.model, Ok(Source::Onnx(_))) || versions.is_empty());
    versions.extend(unnumbered);
    if versions.is_empty() && (triton.is_some() || problem.is_some()) {
        let lack =
            format!("it has a {TRITON_FILE}, but no model; put {} in a folder called 1", Quoted(file_name));
        let problem = problem.clone().unwrap_or_else(|| Reason::InvalidRequest.error(lack));
        versions.push(new_version(entry, 1, Err(problem), shared.clone()));
    }
    versions
}

/// Returns a folder's model or why it cannot be served, or `None` if the folder holds no model of any kind.
fn model_in(folder: &Path, file_name: &str) -> Option<Result<Source>> {
    let usual = folder.join(file_name);
    // Triton's layout puts a model with external data in a folder that is itself called `model.onnx`.
    let file = if usual.is_dir() { usual.join(MODEL_FILE) } else { usual.clone() };
    if exists(&file) && !file.is_dir() {
        return Some(Ok(Source::Onnx(file)));
    }
    if HubFolder::is_at(folder) {
        return Some(Ok(Source::Hub(folder.to_owned())));
    }
    let unusable = |problem: String| Some(Err(Reason::InvalidRequest.error(problem)));
    if usual.is_dir() {
        return unusable(format!(
            "{file_name} is a folder with no {MODEL_FILE} in it; give the model's file that name"
        ));
    }
    let mut files = Vec::new();
    match entries(folder) {
        Err(error) => {
            return unusable(format!("cannot read its folder: {error}; let the server's account read it"));
        }
        Ok(inside) => {
            for (name, path) in inside {
                let below = entries(&path).unwrap_or_default();
                files.extend(below.into_iter().map(|(file, _)| format!("{name}/{file}")));
                files.push(name);
            }
        }
    }
    let onnx_files = Vec::from_iter(files.iter().filter(|file| file.to_lowercase().ends_with(".onnx")));
    if !onnx_files.is_empty() {
        let found = quoted_list(onnx_files.into_iter().map(String::as_str));
        return unusable(format!(
            "its folder has {found}, but no {file_name}; move the one to serve there, under that name"
        ));
    }
    files.iter().find(|file| is_model_file(file)).map(|file| Err(not_onnx(file, file_name)))
}

fn is_model_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let Some((_, ending)) = name.rsplit_once('.') else { return false };
    ending == "bin"
        || MODEL_ENDINGS.contains(&ending)
        || (name.starts_with("model.") && !name.split('.').any(|part| TEXT_ENDINGS.contains(&part)))
}

fn not_onnx(file: &str, wanted: &str) -> Error {
    Reason::InvalidRequest.error(format!(
        "{} is no ONNX file, nor in a folder from the hub with its config.json; download that whole folder, or export the model as {wanted}",
        Quoted(file)
    ))
}

//! cuDNN is one small library that loads several others, which must all come from one install.

use std::path::{Path, PathBuf};

use telegpu_graph::Result;

use super::file_name::version_in_name;
use crate::api::{SharedLibrary, dnn};

/// The sub-libraries that its graph interface needs. The others depend on the first.
const PARTS: [&str; 4] = ["graph", "engines_precompiled", "engines_runtime_compiled", "heuristic"];

/// cuDNN asks the loader for its parts by name, which would prefer those of another install on `LD_LIBRARY_PATH`. A
/// library that is loaded already is found first.
pub(crate) fn load_cudnn(path: &Path) -> Result<()> {
    static LOADED: [SharedLibrary; PARTS.len()] = [const { SharedLibrary::empty() }; PARTS.len()];
    LOADED.iter().zip(parts(path)).try_for_each(|(file, part)| file.load(&part))?;
    dnn::LIBRARY.load(path)
}

/// Names the parts that do not lie beside the library.
pub(crate) fn missing_parts(path: &Path) -> Vec<String> {
    let missing = parts(path).into_iter().filter(|part| !part.exists());
    missing.filter_map(|part| Some(part.file_name()?.to_string_lossy().into_owned())).collect()
}

/// Returns the files of the parts whose names show another release than the library's does.
pub(crate) fn foreign_parts(path: &Path) -> Vec<PathBuf> {
    let own = version_in_name(&real(path)).0;
    let is_foreign =
        |part: &PathBuf| version_in_name(part).0.iter().zip(&own).any(|(theirs, own)| theirs != own);
    parts(path).iter().map(|part| real(part)).filter(is_foreign).collect()
}

fn parts(path: &Path) -> [PathBuf; PARTS.len()] {
    let real = real(path);
    let major = version_in_name(&real).major().map_or(String::new(), |major| format!(".{major}"));
    PARTS.map(|part| real.with_file_name(format!("libcudnn_{part}.so{major}")))
}

fn real(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

//! The folders in which libraries are looked for, in order.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use super::file_name::library_in_name;

/// `--libs` is searched this deep, which reaches `lib/python3.12/site-packages/nvidia/cublas/lib` from a virtual
/// environment's parent.
const CONFIGURED_DEPTH: usize = 7;
/// This limit keeps a mistaken `--libs /` from walking the whole disk.
const CONFIGURED_FOLDERS: usize = 50_000;

/// How a folder came to be searched.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Configured,
    LibraryPath,
    System,
    Toolkit,
    Python,
}

impl Origin {
    pub fn describe(self) -> &'static str {
        match self {
            Origin::Configured => "--libs",
            Origin::LibraryPath => "LD_LIBRARY_PATH",
            Origin::System => "system",
            Origin::Toolkit => "toolkit",
            Origin::Python => "conda or pip",
        }
    }
}

/// The `--libs` setting and the environment variables, which together decide where to look.
#[derive(Clone, Debug)]
pub struct Surroundings {
    pub configured: Option<PathBuf>,
    pub variables: BTreeMap<String, String>,
}

impl Surroundings {
    /// Where the doctor's install command puts NVIDIA's wheels, below the home folder.
    pub const OWN_WHEELS: &str = ".local/share/telegpu/libs";

    pub fn here(configured: Option<PathBuf>) -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        Self {
            configured,
            variables: std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect(),
        }
    }

    /// Returns the path of a system file. `TELEGPU_ROOT` moves them all, so that a test can simulate another
    /// machine.
    pub fn system(&self, path: &str) -> PathBuf {
        self.paths("TELEGPU_ROOT").pop().unwrap_or_else(|| "/".into()).join(path.trim_start_matches('/'))
    }

    fn paths(&self, variable: &str) -> Vec<PathBuf> {
        let entries = self.variables.get(variable).into_iter().flat_map(|value| value.split([':', ';']));
        entries
            .filter(|entry| !entry.is_empty())
            .filter_map(|entry| std::path::absolute(entry).ok())
            .collect()
    }

    /// Folders that hold a CUDA toolkit, if they exist.
    pub fn toolkits(&self) -> Vec<PathBuf> {
        let mut versioned = children(&self.system("/usr/local"), "cuda-");
        versioned.reverse();
        let usual = ["/usr/local/cuda", "/opt/cuda"].map(|path| self.system(path));
        [self.paths("CUDA_HOME"), self.paths("CUDA_PATH"), usual.into(), versioned].concat()
    }

    pub(super) fn folders(&self) -> Vec<(Origin, PathBuf)> {
        let arch = std::env::consts::ARCH;
        let defaults = [&format!("/usr/lib/{arch}-linux-gnu"), "/usr/lib64", "/usr/lib", "/usr/lib/wsl/lib"];
        let defaults = defaults.into_iter().chain(["/usr/local/nvidia/lib64", "/run/opengl-driver/lib"]);
        let cached = cached_folders(&fs::read(self.system("/etc/ld.so.cache")).unwrap_or_default());
        let toolkits = self.toolkits().into_iter().flat_map(|home| {
            ["lib64", "lib", &format!("targets/{arch}-linux/lib"), "extras/CUPTI/lib64"]
                .map(|inner| home.join(inner))
        });
        let groups = [
            (Origin::Configured, self.configured.iter().flat_map(|top| tree(top)).collect()),
            (Origin::LibraryPath, self.paths("LD_LIBRARY_PATH")),
            (Origin::System, cached.into_iter().chain(defaults.map(|path| self.system(path))).collect()),
            (Origin::Toolkit, toolkits.collect()),
            (Origin::Python, self.python_folders()),
        ];
        let labelled =
            |(origin, folders): (Origin, Vec<PathBuf>)| folders.into_iter().map(move |path| (origin, path));
        groups.into_iter().flat_map(labelled).collect()
    }

    fn python_folders(&self) -> Vec<PathBuf> {
        let conda = self.paths("CONDA_PREFIX");
        let home = self.paths("HOME");
        let on_path = self.paths("PATH").into_iter().find(|folder| folder.join("python3").exists());
        let prefixes = [self.paths("VIRTUAL_ENV"), conda.clone()].concat().into_iter();
        let prefixes = prefixes.chain(on_path.and_then(|bin| Some(bin.parent()?.to_owned())));
        let prefixes =
            prefixes.chain(home.iter().map(|home| home.join(".local"))).chain([self.system("/usr/local")]);
        let pythons = prefixes.flat_map(|prefix| children(&prefix.join("lib"), "python"));
        let sites =
            pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
        let sites = sites.chain(home.iter().map(|home| home.join(Self::OWN_WHEELS)));
        let wheels = sites.flat_map(|site| children(&site.join("nvidia"), ""));
        conda.into_iter().chain(wheels).map(|folder| folder.join("lib")).collect()
    }
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut folders = Vec::from_iter(
        named.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_file())).map(|entry| entry.path()),
    );
    folders.sort();
    folders
}

/// Lists the folders below `top`, shallow ones first. Stubs and compatibility drivers are left out, since they must
/// not be loaded unasked.
fn tree(top: &Path) -> Vec<PathBuf> {
    let mut folders = Vec::from_iter(std::path::absolute(top));
    let mut level = 0..folders.len();
    for _ in 0..CONFIGURED_DEPTH {
        let inner = folders[level.clone()].iter().flat_map(|folder| children(folder, ""));
        let wanted =
            inner.filter(|path| path.is_dir() && !path.ends_with("stubs") && !path.ends_with("compat"));
        folders.extend(Vec::from_iter(wanted.take(CONFIGURED_FOLDERS - level.end)));
        level = level.end..folders.len();
    }
    folders
}

/// The folders of NVIDIA's libraries in glibc's cache, in the order in which the loader prefers them.
fn cached_folders(cache: &[u8]) -> Vec<PathBuf> {
    const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";
    const HEADER_BYTES: usize = 48;
    const ENTRY_BYTES: usize = 24;
    const PATH_FIELD: usize = 8;
    let Some(start) = cache.windows(MAGIC.len()).position(|bytes| bytes == MAGIC) else { return Vec::new() };
    let cache = &cache[start..];
    let number = |at: usize| Some(u32::from_ne_bytes(*cache.get(at..)?.first_chunk()?) as usize);
    let path = |entry: usize| {
        let text = cache.get(number(HEADER_BYTES + entry * ENTRY_BYTES + PATH_FIELD)?..)?;
        std::ffi::CStr::from_bytes_until_nul(text).ok()?.to_str().ok().map(Path::new)
    };
    let files = (0..number(MAGIC.len()).unwrap_or(0)).map_while(path);
    let ours =
        files.filter(|file| library_in_name(file).is_some_and(|_| file.extension() != Some("so".as_ref())));
    ours.filter_map(|file| Some(file.parent()?.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loaders_cache_is_read_in_its_order_even_when_cut_short() {
        let paths = ["/wsl/libcuda.so.1", "/lib/libc.so.6", "/stubs/libcuda.so", "/lib/libcuda.so.1"];
        let mut cache = [b"glibc-ld.so.cache1.1", &4_u32.to_ne_bytes()[..], &[0; 24]].concat();
        let mut offset = 48 + 4 * 24;
        for path in paths {
            cache.extend([&[0; 8][..], &(offset as u32).to_ne_bytes(), &[0; 12]].concat());
            offset += path.len() + 1;
        }
        cache.extend(paths.iter().flat_map(|path| path.bytes().chain([0])));
        assert_eq!(cached_folders(&cache), ["/wsl", "/lib"].map(PathBuf::from));
        assert!((0..cache.len()).all(|end| cached_folders(&cache[..end]).len() < 2));
    }
}

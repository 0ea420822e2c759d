//! Finds every copy of each library, and loads none.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::file_name::{library_in_name, version_in_name};
use super::{Library, Origin, Surroundings, Version};

#[derive(Clone, Debug, PartialEq)]
pub struct LibraryFile {
    pub library: Library,
    /// The name that stays when the library is upgraded.
    pub path: PathBuf,
    /// The file that `path` leads to, once its links are followed.
    pub real_path: PathBuf,
    pub origin: Origin,
}

impl LibraryFile {
    /// Returns the version in the file's name, which for a wheel is only the major version.
    pub fn named_version(&self) -> Version {
        [&self.real_path, &self.path]
            .map(|path| version_in_name(path))
            .into_iter()
            .max_by_key(|version| version.0.len())
            .unwrap_or_default()
    }

    pub fn is_beside(&self, other: &Self) -> bool {
        self.real_path.parent() == other.real_path.parent()
    }
}

/// Every copy that was found, in the order of the search.
#[derive(Clone, Debug, Default)]
pub struct Inventory(pub Vec<LibraryFile>);

impl Inventory {
    pub fn search(surroundings: &Surroundings) -> Self {
        let mut folders = HashSet::new();
        let mut files = HashSet::new();
        let is_new =
            |(_, folder): &(_, PathBuf)| folder.canonicalize().is_ok_and(|real| folders.insert(real));
        let found = surroundings.folders().into_iter().filter(is_new);
        let mut copies = Vec::from_iter(found.flat_map(|(origin, folder)| copies_in(&folder, origin)));
        // A name without a version is for the linker. No program loads it while it has a choice.
        copies.sort_by_key(|copy| {
            copy.origin != Origin::Configured && version_in_name(&copy.path).0.is_empty()
        });
        copies.retain(|copy| files.insert((copy.library, copy.real_path.clone())));
        Self(copies)
    }

    pub fn of(&self, library: Library) -> impl Iterator<Item = &LibraryFile> + Clone {
        self.0.iter().filter(move |copy| copy.library == library)
    }
}

fn copies_in(folder: &Path, origin: Origin) -> Vec<LibraryFile> {
    let copy = |path: PathBuf| {
        let library = library_in_name(&path)?;
        let real_path = path.canonicalize().ok()?;
        let is_usable = path.to_str().is_some() && real_path.is_file() && !is_32_bit(&real_path);
        is_usable.then_some(LibraryFile { library, path, real_path, origin })
    };
    let mut copies = Vec::from_iter(
        folder.read_dir().into_iter().flatten().flatten().filter_map(|file| copy(file.path())),
    );
    // `.so.12` is the name that programs ask for. A longer one that no such link leads to is a leftover.
    let rank = |copy: &LibraryFile| version_in_name(&copy.path).0.len().wrapping_sub(1);
    copies.sort_by_key(|copy| (copy.library, rank(copy), Reverse(version_in_name(&copy.path))));
    let kinds = copies.chunk_by(|one, other| one.library == other.library);
    kinds.flat_map(|kind| kind.iter().take_while(|copy| rank(copy) == rank(&kind[0]))).cloned().collect()
}

/// The dynamic loader passes over 32-bit files, so the search does too.
fn is_32_bit(path: &Path) -> bool {
    let mut start = [0; 5];
    File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok() && start == *b"\x7fELF\x01"
}

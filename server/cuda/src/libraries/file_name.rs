//! What the name of a shared library's file says about it.

use std::path::Path;

use super::{Library, Version};

pub(super) fn library_in_name(path: &Path) -> Option<Library> {
    let (stem, rest) = path.file_name()?.to_str()?.strip_prefix("lib")?.split_once(".so")?;
    let is_plain = rest.is_empty() || rest.strip_prefix('.').and_then(Version::parse).is_some();
    Library::ALL.into_iter().find(|library| is_plain && library.stem() == stem)
}

pub(super) fn version_in_name(path: &Path) -> Version {
    let version = path.file_name().and_then(|name| Version::parse(name.to_str()?.split_once(".so.")?.1));
    version.unwrap_or_default()
}

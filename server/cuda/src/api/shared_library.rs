//! Loads a shared library at run time, and looks up its functions.

use std::path::Path;
use std::sync::OnceLock;

use libloading::Library;
use telegpu_graph::{Reason, Result};

/// The one copy of a library that a process uses.
pub struct SharedLibrary(OnceLock<Library>);

impl SharedLibrary {
    pub const fn empty() -> Self {
        Self(OnceLock::new())
    }

    /// Loads the library. The first file stays for the life of the process, and later calls do nothing.
    pub fn load(&self, path: &Path) -> Result<()> {
        if self.0.get().is_none() {
            // SAFETY: loading runs the library's own code, which a probe has first tried in a process of its own.
            let library = unsafe { Library::new(path) }.map_err(|error| {
                let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
                let cause = cause.trim_start_matches(&format!("{}: ", path.display()));
                Reason::DeviceFault.error(format!("{} cannot be loaded: {cause}", path.display()))
            })?;
            drop(self.0.set(library));
        }
        Ok(())
    }

    /// # Safety
    /// `F` must be the function's type.
    pub unsafe fn function<F: Copy>(&self, name: &str) -> Option<F> {
        // SAFETY: the caller upholds this function's contract. The library is never unloaded.
        unsafe { self.0.get()?.get(name.as_bytes()) }.ok().map(|symbol| *symbol)
    }

    pub fn missing<'a>(&self, symbols: impl IntoIterator<Item = &'a &'a str>) -> Vec<String> {
        // SAFETY: the symbol is only looked for, never called.
        let is_missing = |name: &&&str| unsafe { self.function::<*const ()>(name) }.is_none();
        symbols.into_iter().filter(is_missing).map(|name| name.to_string()).collect()
    }
}

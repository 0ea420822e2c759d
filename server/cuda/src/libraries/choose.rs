//! Chooses which copy of each library to use.

use super::{Inventory, Library, LibraryFile, Origin, Selection};
use crate::probe::DriverFacts;

const OLDEST_MAJOR: u32 = 12;

impl Inventory {
    /// Chooses the first copies that the driver and its cards can run. Those that `--libs` names win in any case.
    pub fn choose(&self, driver: Option<&DriverFacts>) -> Selection {
        let newest = driver.and_then(DriverFacts::newest_usable_major).unwrap_or(u32::MAX);
        let best = |library| {
            let fits = |copy: &LibraryFile| {
                copy.named_version().major().is_none_or(|major| (OLDEST_MAJOR..=newest).contains(&major))
            };
            let is_whole = |copy: &LibraryFile| library != Library::Cublas || self.partner(copy).is_some();
            self.of(library)
                .min_by_key(|copy| (copy.origin != Origin::Configured, !fits(copy), !is_whole(copy)))
        };
        let cublas = best(Library::Cublas);
        let alone = best(Library::CublasLt);
        let cublaslt = cublas.and_then(|cublas| self.partner(cublas)).or(alone);
        // A configured cuBLASLt is what the user asked about, even if cuBLAS has another beside it.
        let is_asked_for = |copy: &&LibraryFile| copy.origin == Origin::Configured;
        let cublaslt = cublaslt.filter(is_asked_for).or(alone.filter(is_asked_for)).or(cublaslt);
        let path = |copy: Option<&LibraryFile>| copy.map(|copy| copy.path.clone());
        Selection {
            driver: path(self.of(Library::Driver).next()),
            cublas: path(cublas),
            cublaslt: path(cublaslt),
            nvrtc: path(best(Library::Nvrtc)),
            ..Selection::default()
        }
    }

    /// Finds the cuBLASLt that was installed together with this cuBLAS.
    pub fn partner(&self, cublas: &LibraryFile) -> Option<&LibraryFile> {
        let major = cublas.named_version().major();
        self.of(Library::CublasLt)
            .find(|copy| copy.is_beside(cublas) && copy.named_version().major() == major)
    }
}

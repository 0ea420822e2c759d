//! The copies of the libraries that were chosen, and how a process loads them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use telegpu_graph::{Result, refuse};

use super::Library::{self, Cublas, CublasLt, Driver};
use super::file_name::version_in_name;
use crate::api::{SharedLibrary, blas, cu, lt, rtc};

/// The files that workers load. The front chooses once, so that all of them use what the doctor examined.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    pub driver: Option<PathBuf>,
    pub cublaslt: Option<PathBuf>,
    pub cublas: Option<PathBuf>,
    pub nvrtc: Option<PathBuf>,
    /// This is set only once a probe has found the copy usable.
    pub cudnn: Option<PathBuf>,
    /// If this is set, GEMMs go through cuBLAS instead of cuBLASLt.
    pub skips_cublaslt: bool,
    /// The newest target to compile for, such as 86.
    pub compile_target: Option<i32>,
}

impl Selection {
    pub fn load(&self) -> Result<()> {
        self.load_driver().and_then(|()| self.load_blas())
    }

    pub(crate) fn load_driver(&self) -> Result<()> {
        static PTX_COMPILER: SharedLibrary = SharedLibrary::empty();
        let driver = found(Driver, &self.driver)?;
        // The driver asks the loader for its PTX compiler by name, which fails if their folder is not on the
        // loader's path, as on GKE. A library that is loaded already is found wherever it lies.
        drop(PTX_COMPILER.load(&driver.with_file_name("libnvidia-ptxjitcompiler.so.1")));
        cu::LIBRARY.load(driver)
    }

    /// cuBLASLt comes first, or the loader would look for one of its own choice to go with cuBLAS.
    pub(crate) fn load_blas(&self) -> Result<()> {
        if !self.skips_cublaslt {
            return lt::LIBRARY.load(found(CublasLt, &self.cublaslt)?);
        }
        if let Some(path) = &self.cublaslt {
            drop(lt::LIBRARY.load(path));
        }
        blas::LIBRARY.load(found(Cublas, &self.cublas)?)
    }
}

fn found(library: Library, path: &Option<PathBuf>) -> Result<&Path> {
    let Some(path) = path else {
        refuse!(DeviceFault, "there is no {}; run `telegpud doctor`", library.name())
    };
    Ok(path)
}

/// NVRTC asks the loader for its builtins by name, which finds them only on its path, or loaded already.
pub(crate) fn load_nvrtc(path: &Path) -> Result<()> {
    static BUILTINS: SharedLibrary = SharedLibrary::empty();
    let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let major = version_in_name(&real).major().map_or(String::new(), |major| format!("{major}."));
    let prefix = format!("libnvrtc-builtins.so.{major}");
    let beside = real.with_file_name("").read_dir().into_iter().flatten().flatten();
    for file in beside.filter(|file| file.file_name().to_string_lossy().starts_with(&prefix)) {
        drop(BUILTINS.load(&file.path()));
    }
    rtc::LIBRARY.load(path)
}

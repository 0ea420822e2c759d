//! A library's version and symbols.

use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

use serde::{Deserialize, Serialize};
use telegpu_graph::{Result, refuse};

use crate::api::{SharedLibrary, blas, dnn, lt, rtc};
use crate::compiler::{self, CompilerFacts};
use crate::driver::Device;
use crate::libraries::Library::{self, *};
use crate::libraries::{Selection, Version, foreign_parts, load_cudnn, load_nvrtc, missing_parts};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LibraryFacts {
    pub load_error: Option<String>,
    pub version: Version,
    /// The CUDA release that the library came with, if it reports that.
    pub cuda: Option<Version>,
    /// The symbols and the sub-libraries that it lacks.
    pub missing: Vec<String>,
    /// The sub-libraries that come from another release.
    pub foreign_parts: Vec<PathBuf>,
    /// Only NVRTC has these facts.
    pub compiler: Option<CompilerFacts>,
}

/// Lists the functions that telegpu calls. For an optional library, it lists the one that makes a handle, and then
/// a few that any user needs.
fn symbols(library: Library) -> &'static [&'static str] {
    match library {
        Driver => &[],
        Cublas => blas::SYMBOLS,
        CublasLt => lt::SYMBOLS,
        Nvrtc => rtc::SYMBOLS,
        Nvml => {
            &["nvmlInit_v2", "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetUUID"]
        }
        Curand => &["curandCreateGenerator", "curandGenerateUniform", "curandDestroyGenerator"],
        Cufft => &["cufftCreate", "cufftPlanMany", "cufftExecC2C", "cufftDestroy"],
        Cusolver => &["cusolverDnCreate", "cusolverDnSgetrf", "cusolverDnDestroy"],
        Cusparse => &["cusparseCreate", "cusparseSpMM", "cusparseDestroy"],
        Cudnn => dnn::SYMBOLS,
        Cupti => &["cuptiSubscribe", "cuptiActivityEnable", "cuptiUnsubscribe"],
    }
}

/// `partner` is the cuBLASLt to load before a cuBLAS.
pub fn examine_library(library: Library, path: &Path, partner: Option<&Path>) -> LibraryFacts {
    static OTHER: SharedLibrary = SharedLibrary::empty();
    if let Some(partner) = partner {
        drop(lt::LIBRARY.load(partner));
    }
    let (file, loaded) = match library {
        Nvrtc => (&rtc::LIBRARY, load_nvrtc(path)),
        Cudnn => {
            // cuDNN ends the process at its first call if a part is missing, and may if parts do not match.
            let parts = LibraryFacts {
                missing: missing_parts(path),
                foreign_parts: foreign_parts(path),
                ..LibraryFacts::default()
            };
            if !parts.missing.is_empty() || !parts.foreign_parts.is_empty() {
                return parts;
            }
            (&dnn::LIBRARY, load_cudnn(path))
        }
        _ => (&OTHER, OTHER.load(path)),
    };
    if let Err(error) = loaded {
        return LibraryFacts { load_error: Some(error.to_string()), ..LibraryFacts::default() };
    }
    let version = version(library, file).unwrap_or_default();
    let missing = file.missing(symbols(library));
    let cuda = match library {
        Cublas | CublasLt => number(file, &format!("{}GetCudartVersion", library.stem()))
            .map(Version::of_cuda)
            .or(Some(version.release())),
        Cudnn => number(file, "cudnnGetCudartVersion").map(Version::of_cuda),
        Nvrtc => Some(version.clone()),
        _ => None,
    };
    let compiler = (library == Nvrtc && missing.is_empty()).then(compiler::describe);
    LibraryFacts {
        load_error: None,
        version,
        cuda: cuda.filter(|cuda| cuda.major().is_some()),
        missing,
        foreign_parts: Vec::new(),
        compiler,
    }
}

/// The version of the library that does the GEMMs, which must be loaded.
pub(crate) fn loaded_blas_version(selection: &Selection) -> Version {
    let version = if selection.skips_cublaslt {
        version(Cublas, &blas::LIBRARY)
    } else {
        version(CublasLt, &lt::LIBRARY)
    };
    version.unwrap_or_default()
}

pub(crate) fn loaded_cudnn_version() -> Version {
    version(Cudnn, &dnn::LIBRARY).unwrap_or_default()
}

fn number(file: &SharedLibrary, function: &str) -> Option<u32> {
    // SAFETY: the version functions of cuBLAS and cuDNN take nothing, and return a size_t.
    unsafe { file.function::<unsafe extern "C" fn() -> usize>(function).map(|get| get() as u32) }
}

fn version(library: Library, file: &SharedLibrary) -> Option<Version> {
    let mut first = 0;
    let mut second = 0;
    // SAFETY: these are the signatures in NVIDIA's headers, and 0 is success in each library.
    unsafe {
        match library {
            Nvrtc => {
                let get = file.function::<unsafe extern "C" fn(*mut u32, *mut u32) -> i32>("nvrtcVersion")?;
                (get(&mut first, &mut second) == 0).then(|| Version::of([first, second]))
            }
            CublasLt => number(file, "cublasLtGetVersion")
                .map(|all| Version::of([all / 10_000, all / 100 % 100, all % 100])),
            Driver | Nvml | Cupti => None,
            _ => {
                let name = format!("{}GetProperty", library.stem());
                let get = file.function::<unsafe extern "C" fn(i32, *mut u32) -> i32>(&name)?;
                (0..3)
                    .map(|part| (get(part, &mut first) == 0).then_some(first))
                    .collect::<Option<Vec<_>>>()
                    .map(Version::of)
            }
        }
    }
}

/// Makes a handle in an optional library, and leaves it for the process's end to free.
pub fn make_handle(library: Library, path: &Path, selection: &Selection, ordinal: u32) -> Result<()> {
    const DEFAULT_GENERATOR: i32 = 100;
    static FILE: SharedLibrary = SharedLibrary::empty();
    type Handle = *mut c_void;
    extern "C" fn ignore(_: Handle, _: u32, _: u32, _: Handle) {}

    let _context = Device::open(selection, ordinal)?;
    FILE.load(path)?;
    let name = symbols(library).first().copied().unwrap_or_default();
    let mut handle = null_mut();
    // SAFETY: these are the signatures in NVIDIA's headers. cuFFT's handle is an int, for which there is room.
    let status = unsafe {
        match library {
            Curand => FILE.function::<unsafe extern "C" fn(*mut Handle, i32) -> i32>(name).map(|create| create(&mut handle, DEFAULT_GENERATOR)),
            Cupti => FILE
                .function::<unsafe extern "C" fn(*mut Handle, extern "C" fn(Handle, u32, u32, Handle), Handle) -> i32>(name)
                .map(|create| create(&mut handle, ignore, null_mut())),
            Cufft | Cusolver | Cusparse => {
                FILE.function::<unsafe extern "C" fn(*mut Handle) -> i32>(name).map(|create| create(&mut handle))
            }
            _ => refuse!(Internal, "{} is not optional", library.name()),
        }
    };
    match status {
        Some(0) => Ok(()),
        Some(status) => refuse!(DeviceFault, "{name} returned {status}"),
        None => refuse!(DeviceFault, "it lacks {name}"),
    }
}

//! Finds the driver and cuBLASLt at run time, and says what is wrong when that fails.

use std::path::PathBuf;
use std::sync::LazyLock;

use cudarc::{cublaslt, driver};
use libloading::Library;
use telegpu_compute::{Finding, Platform};

use crate::api::{Status, cu, fetch, lt, rtc};

/// The code of the one finding that a machine without NVIDIA hardware is expected to give.
pub const DRIVER_NOT_FOUND: &str = "DRIVER_NOT_FOUND";

const OLDEST_DRIVER: i32 = 12_000;
const OLDEST_CUBLASLT: usize = 120_000;
const INSTALL_CUBLAS: &str = "Install cuBLAS 12 or 13, no newer in its major version than the driver's CUDA. \
                              If it is installed, set CUDA_HOME or add its folder to LD_LIBRARY_PATH";

/// Loads the libraries, once. No other CUDA call may be made unless this has succeeded.
pub fn platform() -> Result<Platform, Finding> {
    static PLATFORM: LazyLock<Result<Platform, Finding>> = LazyLock::new(|| {
        let driver = load_driver()?;
        let devices = count_devices()?;
        let cublaslt = load_cublaslt(driver / 1000)?;
        let libraries =
            vec![("CUDA driver".to_owned(), cuda_version(driver)), ("cuBLASLt".to_owned(), cublaslt)];
        Ok(Platform { devices, libraries })
    });
    PLATFORM.clone()
}

fn cuda_version(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Opens the file that cudarc will open, and leaves it loaded.
fn open_like_cudarc(name: &str) -> Option<Library> {
    // SAFETY: NVIDIA's libraries are safe to load.
    cudarc::get_lib_name_candidates(name).iter().find_map(|file| unsafe { Library::new(file) }.ok())
}

fn missing_symbol(library: &Library, symbols: &[&'static str]) -> Option<&'static str> {
    // SAFETY: the symbol is only looked for, never called.
    symbols.iter().copied().find(|symbol| unsafe { library.get::<*const ()>(symbol.as_bytes()) }.is_err())
}

fn load_driver() -> Result<i32, Finding> {
    let Some(_loaded) = open_like_cudarc("cuda") else {
        return Err(Finding::new(
            DRIVER_NOT_FOUND,
            "libcuda.so.1, which comes with the NVIDIA driver and not with the CUDA toolkit, cannot be loaded",
            "Install the NVIDIA driver, version 525 or later, or start the container with `--gpus all`",
        ));
    };
    // SAFETY: the library was just found under the names that this tries.
    let library = unsafe { driver::sys::culib() };
    let unusable = |problem: String| {
        Finding::new(
            "DRIVER_UNUSABLE",
            problem,
            "Install the NVIDIA driver, version 525 (CUDA 12.0) or later",
        )
    };
    if let Some(symbol) =
        missing_symbol(library, cu::SYMBOLS).or(missing_symbol(library, &["cuEventElapsedTime"]))
    {
        return Err(unusable(format!(
            "the libcuda that was loaded lacks {symbol}, so it is too old or not a driver"
        )));
    }
    // SAFETY: the function writes the version.
    match unsafe { fetch("tell its version", |version| cu::cuDriverGetVersion(version)) } {
        Ok(version) if version >= OLDEST_DRIVER => Ok(version),
        Ok(version) => Err(unusable(format!("the driver supports only CUDA {}", cuda_version(version)))),
        Err(error) => Err(unusable(error.to_string())),
    }
}

fn count_devices() -> Result<u32, Finding> {
    // SAFETY: the first call takes no pointer, and the second writes the count.
    let count = unsafe {
        cu::cuInit(0)
            .or_fail("start")
            .and_then(|()| fetch("count its devices", |count| cu::cuDeviceGetCount(count)))
    };
    let problem = match count {
        Ok(count) if count > 0 => return Ok(count as u32),
        Ok(_) => "the driver sees no device".to_owned(),
        Err(error) => error.to_string(),
    };
    let remedy = match std::env::var("CUDA_VISIBLE_DEVICES") {
        Ok(visible) => format!(
            "CUDA_VISIBLE_DEVICES is {visible:?}: correct or unset it, and check that `nvidia-smi` works"
        ),
        Err(_) => {
            "Check that `nvidia-smi` works, and that no `stubs` folder is in LD_LIBRARY_PATH".to_owned()
        }
    };
    Err(Finding::new("DRIVER_INIT_FAILED", problem, remedy))
}

fn load_cublaslt(driver_major: i32) -> Result<String, Finding> {
    let Some(_loaded) = open_like_cudarc("cublasLt").or_else(|| open_from_toolkit("cublasLt")) else {
        return Err(Finding::new("CUBLASLT_NOT_FOUND", "libcublasLt cannot be loaded", INSTALL_CUBLAS));
    };
    // SAFETY: the loader now knows the library under one of the names that this tries.
    let library = unsafe { cublaslt::sys::culib() };
    let unusable = |problem: String| Finding::new("CUBLASLT_UNUSABLE", problem, INSTALL_CUBLAS);
    if let Some(symbol) = missing_symbol(library, lt::SYMBOLS) {
        return Err(unusable(format!("the libcublasLt that was loaded lacks {symbol}")));
    }
    // SAFETY: the symbol is there, and takes no argument.
    let number = unsafe { lt::cublasLtGetVersion() };
    let version = format!("{}.{}.{}", number / 10_000, number / 100 % 100, number % 100);
    if number < OLDEST_CUBLASLT || number / 10_000 > driver_major as usize {
        return Err(unusable(format!("cuBLASLt is {version} and the driver supports CUDA {driver_major}")));
    }
    Ok(version)
}

pub(crate) fn load_nvrtc() -> telegpu_graph::Result<()> {
    const REMEDY: &str = "Its admin can install NVRTC 12 or 13, and add it to LD_LIBRARY_PATH. Kernels in PTX need no compiler";
    let Some(_loaded) = open_like_cudarc("nvrtc").or_else(|| open_from_toolkit("nvrtc")) else {
        telegpu_graph::refuse!(Unsupported, "the server has no NVRTC to compile CUDA C++ with. {REMEDY}");
    };
    // SAFETY: the loader now knows the library under one of the names that this tries.
    match missing_symbol(unsafe { cudarc::nvrtc::sys::culib() }, rtc::SYMBOLS) {
        Some(symbol) => telegpu_graph::refuse!(Unsupported, "the server's NVRTC lacks {symbol}. {REMEDY}"),
        None => Ok(()),
    }
}

/// cudarc has no search path, but finds a library by its short name once it is loaded.
fn open_from_toolkit(name: &str) -> Option<Library> {
    let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(std::env::var_os).map(PathBuf::from);
    let homes = homes.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let folders = homes.flat_map(|home| [home.join("lib64"), home.join("lib")]);
    let mut files =
        folders.flat_map(|folder| [13, 12].map(|major| folder.join(format!("lib{name}.so.{major}"))));
    // SAFETY: NVIDIA's libraries are safe to load.
    let library = files.find_map(|file| unsafe { Library::new(file) }.ok())?;
    open_like_cudarc(name).map(|_| library)
}

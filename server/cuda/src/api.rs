//! Every library function that is called. cudarc panics on a missing symbol, so a function can only
//! be named through the lists that `load` probes. All of them exist in CUDA 12.0.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use cudarc::cublaslt::sys::cublasStatus_t;
use cudarc::driver::sys::CUresult;
use telegpu_graph::{Reason, Result};

macro_rules! functions {
    ($module:ident: $($name:ident)*) => {
        pub use cudarc::$module::sys::{$($name),*};
        pub const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

pub mod cu {
    use std::sync::LazyLock;

    use cudarc::driver::sys::{CUevent, CUresult, culib};

    functions! { driver:
        cuDriverGetVersion cuInit cuGetErrorName cuGetErrorString
        cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetUuid_v2 cuDeviceGetAttribute
        cuDevicePrimaryCtxRetain cuCtxSetCurrent
        cuMemGetInfo_v2 cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
        cuMemPoolCreate cuMemPoolDestroy cuMemPoolSetAttribute cuMemPoolGetAttribute cuMemPoolTrimTo
        cuMemAllocFromPoolAsync cuMemFreeAsync
        cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
        cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
        cuStreamBeginCapture_v2 cuStreamEndCapture cuGraphDestroy
        cuGraphInstantiateWithFlags cuGraphExecUpdate_v2 cuGraphExecDestroy cuGraphLaunch
        cuModuleLoadData cuModuleUnload cuModuleGetFunction cuLaunchKernel
    }

    type ElapsedTime = unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult;

    /// Looked up by hand, since cudarc's CUDA 13 bindings have only the `_v2` of driver 12.8.
    pub static EVENT_ELAPSED_TIME: LazyLock<Option<ElapsedTime>> = LazyLock::new(|| {
        // SAFETY: this is the signature that cuda.h gives the symbol.
        unsafe { culib().get::<ElapsedTime>(b"cuEventElapsedTime").ok().map(|symbol| *symbol) }
    });
}

pub mod lt {
    functions! { cublaslt:
        cublasLtGetVersion cublasLtCreate cublasLtDestroy cublasLtMatmul cublasLtMatmulAlgoGetHeuristic
        cublasLtMatmulDescCreate cublasLtMatmulDescDestroy cublasLtMatmulDescSetAttribute
        cublasLtMatrixLayoutCreate cublasLtMatrixLayoutDestroy cublasLtMatrixLayoutSetAttribute
        cublasLtMatmulPreferenceCreate cublasLtMatmulPreferenceDestroy cublasLtMatmulPreferenceSetAttribute
    }
}

pub trait Status {
    /// `action` completes "could not …".
    fn or_fail(self, action: &str) -> Result<()>;
}

impl Status for CUresult {
    fn or_fail(self, action: &str) -> Result<()> {
        let reason = match self {
            CUresult::CUDA_SUCCESS => return Ok(()),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Reason::OutOfMemory,
            _ => Reason::DeviceFault,
        };
        let text = |describe: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
            let mut text = std::ptr::null();
            // SAFETY: the driver leaves the pointer null, or points it at a static string.
            unsafe {
                describe(self, &mut text);
                if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
            }
        };
        let (name, meaning) = (text(cu::cuGetErrorName), text(cu::cuGetErrorString));
        Err(reason.error(format!("CUDA could not {action}: {meaning} ({name}, {})", self as u32)))
    }
}

impl Status for cublasStatus_t {
    fn or_fail(self, action: &str) -> Result<()> {
        let reason = match self {
            cublasStatus_t::CUBLAS_STATUS_SUCCESS => return Ok(()),
            cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED => Reason::OutOfMemory,
            _ => Reason::DeviceFault,
        };
        Err(reason.error(format!("cuBLASLt could not {action}: {self:?}")))
    }
}

/// Calls a function that answers through a pointer.
///
/// # Safety
/// `call` must write a valid `T` whenever it reports success, unless all zeros are one.
pub unsafe fn fetch<T, S: Status>(action: &str, call: impl FnOnce(*mut T) -> S) -> Result<T> {
    let mut value = MaybeUninit::zeroed();
    call(value.as_mut_ptr()).or_fail(action)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { value.assume_init() })
}

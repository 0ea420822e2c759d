//! Every library function that is called. cudarc panics on a missing symbol, so a function can only
//! be named through the lists that `load` probes. All of them exist in CUDA 12.0.
//! Newer ones, and those that cudarc's CUDA 13 bindings lack, are looked up by hand.

use std::ffi::CStr;
use std::mem::MaybeUninit;

use cudarc::cublaslt::sys::cublasStatus_t;
use cudarc::driver::sys::CUresult;
use cudarc::nvrtc::sys::nvrtcResult;
use telegpu_graph::{Reason, Result};

macro_rules! functions {
    ($module:ident: $($name:ident)*) => {
        pub use cudarc::$module::sys::{$($name),*};
        pub const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

pub mod cu {
    use std::sync::LazyLock;

    use std::ffi::{c_char, c_void};

    use cudarc::driver::sys::{
        CUevent, CUfunction, CUgraph, CUgraphNode, CUkernel, CUresult, CUstream, CUstreamCaptureStatus, culib,
    };

    functions! { driver:
        cuDriverGetVersion cuInit cuGetErrorName cuGetErrorString
        cuDeviceGetCount cuDeviceGet cuDeviceGetName cuDeviceGetUuid_v2 cuDeviceGetAttribute
        cuDevicePrimaryCtxRetain cuCtxSetCurrent
        cuMemGetInfo_v2 cuMemHostRegister_v2 cuMemHostUnregister cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2
        cuMemPoolCreate cuMemPoolDestroy cuMemPoolSetAttribute cuMemPoolGetAttribute cuMemPoolTrimTo
        cuMemAllocFromPoolAsync cuMemFreeAsync cuMemAllocHost_v2 cuMemFreeHost cuMemsetD8Async
        cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuStreamWaitEvent
        cuEventCreate cuEventDestroy_v2 cuEventRecord cuEventQuery
        cuStreamBeginCapture_v2 cuStreamEndCapture cuGraphDestroy
        cuGraphInstantiateWithFlags cuGraphExecUpdate_v2 cuGraphExecDestroy cuGraphLaunch
        cuGraphNodeGetType cuGraphKernelNodeGetParams_v2 cuGraphExecKernelNodeSetParams_v2
        cuModuleLoadDataEx cuModuleUnload cuModuleGetFunction cuFuncGetAttribute cuFuncSetAttribute cuLaunchKernel
    }

    macro_rules! by_hand {
        ($($name:ident = $symbol:ident($($parameter:ty),*);)*) => {$(
            pub static $name: LazyLock<Option<unsafe extern "C" fn($($parameter),*) -> CUresult>> = LazyLock::new(|| {
                // SAFETY: this is the signature that cuda.h gives the symbol.
                unsafe { culib().get(stringify!($symbol).as_bytes()).ok().map(|symbol| *symbol) }
            });
        )*};
    }

    type Capture = *mut CUstreamCaptureStatus;
    type Nodes = *mut *const CUgraphNode;

    by_hand! {
        EVENT_ELAPSED_TIME = cuEventElapsedTime(*mut f32, CUevent, CUevent);
        UPDATE_CAPTURE_DEPENDENCIES = cuStreamUpdateCaptureDependencies(CUstream, *const CUgraphNode, usize, u32);
        CAPTURE_INFO = cuStreamGetCaptureInfo_v2(CUstream, Capture, *mut u64, *mut CUgraph, Nodes, *mut usize);
        DEPENDENCIES = cuGraphNodeGetDependencies(CUgraphNode, *mut CUgraphNode, *mut usize);
        // From driver 12.3 on.
        CAPTURE_INFO_WITH_EDGES =
            cuStreamGetCaptureInfo_v3(CUstream, Capture, *mut u64, *mut CUgraph, Nodes, *mut *const c_void, *mut usize);
        DEPENDENCIES_WITH_EDGES = cuGraphNodeGetDependencies_v2(CUgraphNode, *mut CUgraphNode, *mut c_void, *mut usize);
        FUNCTION_NAME = cuFuncGetName(*mut *const c_char, CUfunction);
        KERNEL_NAME = cuKernelGetName(*mut *const c_char, CUkernel);
    }
}

/// A function that every supported driver has.
pub fn required<F: Copy>(function: &Option<F>) -> Result<F> {
    function.ok_or_else(|| {
        Reason::DeviceFault.error("the driver lacks a function of CUDA 12.0; install it again")
    })
}

pub mod rtc {
    functions! { nvrtc:
        nvrtcVersion nvrtcGetNumSupportedArchs nvrtcGetSupportedArchs nvrtcCreateProgram nvrtcCompileProgram
        nvrtcAddNameExpression nvrtcGetLoweredName nvrtcGetProgramLogSize nvrtcGetProgramLog
        nvrtcGetCUBINSize nvrtcGetCUBIN nvrtcGetPTXSize nvrtcGetPTX
    }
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
            cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED => Reason::Unsupported,
            _ => Reason::DeviceFault,
        };
        Err(reason.error(format!("cuBLASLt could not {action}: {self:?}")))
    }
}

impl Status for nvrtcResult {
    fn or_fail(self, action: &str) -> Result<()> {
        match self {
            nvrtcResult::NVRTC_SUCCESS => Ok(()),
            nvrtcResult::NVRTC_ERROR_OUT_OF_MEMORY => Err(Reason::LimitExceeded
                .error("the compiler ran out of memory (--max-compile-memory); simplify the kernel")),
            _ => Err(Reason::InvalidKernel.error(format!("NVRTC could not {action}: {self:?}"))),
        }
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

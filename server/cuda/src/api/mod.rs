//! Declares every library function that telegpu calls. All of those in a `functions!` list exist in CUDA 12.0 or cuDNN 9.0.
//!
//! The types are cudarc's, and each function's parameters are checked against cudarc's own. cudarc's loader is not used, because
//! it takes the first file of a name on the loader's path, and panics on a missing symbol.

macro_rules! functions {
    ($module:ident -> $status:ty, else $missing:expr; $($name:ident($($parameter:ty),*);)*) => {
        pub static LIBRARY: super::SharedLibrary = super::SharedLibrary::empty();
        pub const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
        $(functions!(@name $module $status, $missing, $name [] [$($parameter,)*]);)*
    };
    // Macro hygiene makes the `argument` of each step of this recursion a distinct name.
    (@name $module:ident $status:ty, $missing:expr, $name:ident [$($done:tt)*] [$next:ty, $($rest:ty,)*]) => {
        functions!(@name $module $status, $missing, $name [$($done)* argument: $next,] [$($rest,)*]);
    };
    (@name $module:ident $status:ty, $missing:expr, $name:ident [$($argument:ident: $parameter:ty,)*] []) => {
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $parameter),*) -> $status {
            let _: unsafe fn($($parameter),*) -> _ = cudarc::$module::sys::$name;
            static FUNCTION: std::sync::OnceLock<Option<unsafe extern "C" fn($($parameter),*) -> $status>> =
                std::sync::OnceLock::new();
            // SAFETY: the signature is the library's, and the arguments are the caller's promise.
            unsafe {
                match FUNCTION.get_or_init(|| LIBRARY.function(stringify!($name))) {
                    Some(function) => function($($argument),*),
                    None => $missing,
                }
            }
        }
    };
}

pub mod blas;
pub mod cu;
pub mod dnn;
pub mod lt;
pub mod rtc;
mod shared_library;

use std::cell::Cell;
use std::ffi::CStr;
use std::mem::MaybeUninit;

use cudarc::driver::sys::CUresult;
use cudarc::nvrtc::sys::nvrtcResult;
use telegpu_graph::{Reason, Result};

pub use shared_library::SharedLibrary;

/// Unwraps a function that every supported driver has.
pub fn required<F: Copy>(function: &Option<F>) -> Result<F> {
    function.ok_or_else(|| {
        Reason::DeviceFault.error("the driver lacks a function of CUDA 12.0; install it again")
    })
}

thread_local! {
    static LAST_FAILURE: Cell<Option<u32>> = const { Cell::new(None) };
}

/// The number of the driver's error behind this thread's latest failure, if one came since the last call.
pub fn take_driver_status() -> Option<u32> {
    LAST_FAILURE.take()
}

pub trait Status {
    /// Turns a failure into an error, in whose message `action` follows "could not".
    fn or_fail(self, action: &str) -> Result<()>;
}

impl Status for CUresult {
    fn or_fail(self, action: &str) -> Result<()> {
        let reason = match self {
            CUresult::CUDA_SUCCESS => return Ok(()),
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Reason::OutOfMemory,
            _ => Reason::DeviceFault,
        };
        LAST_FAILURE.set(Some(self as u32));
        let text = |describe: unsafe fn(CUresult, *mut *const std::ffi::c_char) -> CUresult| {
            let mut text = std::ptr::null();
            // SAFETY: the driver leaves the pointer null, or points it at a static string.
            unsafe {
                describe(self, &mut text);
                if text.is_null() { "unknown".into() } else { CStr::from_ptr(text).to_string_lossy() }
            }
        };
        let name = text(cu::cuGetErrorName);
        let meaning = text(cu::cuGetErrorString);
        Err(reason.error(format!("CUDA could not {action}: {meaning} ({name}, {})", self as u32)))
    }
}

macro_rules! blas_status {
    ($($module:ident $library:literal)*) => {$(
        impl Status for cudarc::$module::sys::cublasStatus_t {
            fn or_fail(self, action: &str) -> Result<()> {
                let reason = match self {
                    Self::CUBLAS_STATUS_SUCCESS => return Ok(()),
                    Self::CUBLAS_STATUS_ALLOC_FAILED => Reason::OutOfMemory,
                    Self::CUBLAS_STATUS_NOT_SUPPORTED | Self::CUBLAS_STATUS_ARCH_MISMATCH => Reason::Unsupported,
                    _ => Reason::DeviceFault,
                };
                Err(reason.error(format!("{} could not {action}: {self:?}", $library)))
            }
        }
    )*};
}

blas_status!(cublaslt "cuBLASLt" cublas "cuBLAS");

impl Status for dnn::Code {
    fn or_fail(self, action: &str) -> Result<()> {
        match self {
            dnn::Code(0) => Ok(()),
            dnn::Code(code) => Err(Reason::DeviceFault
                .error(format!("cuDNN could not {action}: {} ({code})", dnn::last_error()))),
        }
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
    // SAFETY: the caller upholds this function's contract.
    Ok(unsafe { value.assume_init() })
}

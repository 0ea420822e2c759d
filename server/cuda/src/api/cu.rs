//! The functions of the CUDA driver that telegpu calls.

use std::ffi::{c_char, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::*;

functions! {
    driver -> CUresult, else CUresult::CUDA_ERROR_NOT_FOUND;
    cuDriverGetVersion(*mut i32);
    cuInit(u32);
    cuGetErrorName(CUresult, *mut *const c_char);
    cuGetErrorString(CUresult, *mut *const c_char);
    cuDeviceGetCount(*mut i32);
    cuDeviceGet(*mut CUdevice, i32);
    cuDeviceGetName(*mut c_char, i32, CUdevice);
    cuDeviceGetUuid_v2(*mut CUuuid, CUdevice);
    cuDeviceGetAttribute(*mut i32, CUdevice_attribute, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxSetCurrent(CUcontext);
    cuMemGetInfo_v2(*mut usize, *mut usize);
    cuMemHostRegister_v2(*mut c_void, usize, u32);
    cuMemHostUnregister(*mut c_void);
    cuMemcpyHtoDAsync_v2(CUdeviceptr, *const c_void, usize, CUstream);
    cuMemcpyDtoHAsync_v2(*mut c_void, CUdeviceptr, usize, CUstream);
    cuMemPoolCreate(*mut CUmemoryPool, *const CUmemPoolProps);
    cuMemPoolDestroy(CUmemoryPool);
    cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuMemPoolGetAttribute(CUmemoryPool, CUmemPool_attribute, *mut c_void);
    cuMemPoolTrimTo(CUmemoryPool, usize);
    cuMemAllocFromPoolAsync(*mut CUdeviceptr, usize, CUmemoryPool, CUstream);
    cuMemFreeAsync(CUdeviceptr, CUstream);
    cuMemAllocHost_v2(*mut *mut c_void, usize);
    cuMemFreeHost(*mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuStreamCreate(*mut CUstream, u32);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, u32);
    cuEventCreate(*mut CUevent, u32);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuStreamBeginCapture_v2(CUstream, CUstreamCaptureMode);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuGraphDestroy(CUgraph);
    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphExecUpdate_v2(CUgraphExec, CUgraph, *mut CUgraphExecUpdateResultInfo);
    cuGraphExecDestroy(CUgraphExec);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphNodeGetType(CUgraphNode, *mut CUgraphNodeType);
    cuGraphKernelNodeGetParams_v2(CUgraphNode, *mut CUDA_KERNEL_NODE_PARAMS);
    cuGraphExecKernelNodeSetParams_v2(CUgraphExec, CUgraphNode, *const CUDA_KERNEL_NODE_PARAMS);
    cuModuleLoadDataEx(*mut CUmodule, *const c_void, u32, *mut CUjit_option, *mut *mut c_void);
    cuLinkCreate_v2(u32, *mut CUjit_option, *mut *mut c_void, *mut CUlinkState);
    cuLinkAddData_v2(CUlinkState, CUjitInputType, *mut c_void, usize, *const c_char, u32, *mut CUjit_option,
        *mut *mut c_void);
    cuLinkComplete(CUlinkState, *mut *mut c_void, *mut usize);
    cuLinkDestroy(CUlinkState);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut i32, CUfunction_attribute, CUfunction);
    cuFuncSetAttribute(CUfunction, CUfunction_attribute, i32);
    cuLaunchKernel(CUfunction, u32, u32, u32, u32, u32, u32, u32, CUstream, *mut *mut c_void,
        *mut *mut c_void);
}

// This declares the functions that may be absent, because they are newer or few devices need them, and those that
// cudarc's CUDA 13 bindings lack.
macro_rules! by_hand {
    ($($name:ident = $symbol:ident($($parameter:ty),*);)*) => {$(
        pub static $name: LazyLock<Option<unsafe extern "C" fn($($parameter),*) -> CUresult>> = LazyLock::new(|| {
            // SAFETY: this is the signature that cuda.h gives the symbol.
            unsafe { LIBRARY.function(stringify!($symbol)) }
        });
    )*};
}

pub const REQUIRED_BY_HAND: &[&str] = &[
    "cuEventElapsedTime",
    "cuStreamUpdateCaptureDependencies",
    "cuStreamGetCaptureInfo_v2",
    "cuGraphNodeGetDependencies",
];

type Capture = *mut CUstreamCaptureStatus;
type Nodes = *mut *const CUgraphNode;

by_hand! {
    EVENT_ELAPSED_TIME = cuEventElapsedTime(*mut f32, CUevent, CUevent);
    UPDATE_CAPTURE_DEPENDENCIES = cuStreamUpdateCaptureDependencies(CUstream, *const CUgraphNode, usize, u32);
    CAPTURE_INFO = cuStreamGetCaptureInfo_v2(CUstream, Capture, *mut u64, *mut CUgraph, Nodes, *mut usize);
    DEPENDENCIES = cuGraphNodeGetDependencies(CUgraphNode, *mut CUgraphNode, *mut usize);
    // Only a device without memory pools needs these two.
    ALLOCATE = cuMemAlloc_v2(*mut CUdeviceptr, usize);
    FREE = cuMemFree_v2(CUdeviceptr);
    // Without this one, a lone run's end is noticed a microsecond later.
    WRITE_VALUE = cuStreamWriteValue32_v2(CUstream, CUdeviceptr, u32, u32);
    // This one exists from driver 12.8 on, and those below it from 12.3.
    EVENT_ELAPSED_TIME_UNCHECKED = cuEventElapsedTime_v2(*mut f32, CUevent, CUevent);
    CAPTURE_INFO_WITH_EDGES =
        cuStreamGetCaptureInfo_v3(CUstream, Capture, *mut u64, *mut CUgraph, Nodes, *mut *const c_void, *mut usize);
    DEPENDENCIES_WITH_EDGES = cuGraphNodeGetDependencies_v2(CUgraphNode, *mut CUgraphNode, *mut c_void, *mut usize);
    FUNCTION_NAME = cuFuncGetName(*mut *const c_char, CUfunction);
    KERNEL_NAME = cuKernelGetName(*mut *const c_char, CUkernel);
}

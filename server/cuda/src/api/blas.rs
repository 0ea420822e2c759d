//! The functions of cuBLAS that telegpu calls.

use std::ffi::c_void;

use cudarc::cublas::sys::*;

functions! {
    cublas -> cublasStatus_t, else cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED;
    cublasCreate_v2(*mut cublasHandle_t);
    cublasDestroy_v2(cublasHandle_t);
    cublasSetStream_v2(cublasHandle_t, cudaStream_t);
    cublasSetWorkspace_v2(cublasHandle_t, *mut c_void, usize);
    cublasSetMathMode(cublasHandle_t, cublasMath_t);
    cublasGemmStridedBatchedEx(cublasHandle_t, cublasOperation_t, cublasOperation_t, i32, i32, i32,
        *const c_void, *const c_void, cudaDataType, i32, i64, *const c_void, cudaDataType, i32, i64,
        *const c_void, *mut c_void, cudaDataType, i32, i64, i32, cublasComputeType_t, cublasGemmAlgo_t);
}

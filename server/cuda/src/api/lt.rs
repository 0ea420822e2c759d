//! The functions of cuBLASLt that telegpu calls.

use std::ffi::c_void;
use std::sync::LazyLock;

use cudarc::cublaslt::sys::*;

functions! {
    cublaslt -> cublasStatus_t, else cublasStatus_t::CUBLAS_STATUS_NOT_INITIALIZED;
    cublasLtCreate(*mut cublasLtHandle_t);
    cublasLtDestroy(cublasLtHandle_t);
    cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, *const c_void, *const c_void,
        cublasLtMatrixLayout_t, *const c_void, cublasLtMatrixLayout_t, *const c_void, *const c_void,
        cublasLtMatrixLayout_t, *mut c_void, cublasLtMatrixLayout_t, *const cublasLtMatmulAlgo_t,
        *mut c_void, usize, cudaStream_t);
    cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
        cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatmulPreference_t,
        i32, *mut cublasLtMatmulHeuristicResult_t, *mut i32);
    cublasLtMatmulDescCreate(*mut cublasLtMatmulDesc_t, cublasComputeType_t, cudaDataType_t);
    cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t);
    cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, *const c_void,
        usize);
    cublasLtMatrixLayoutCreate(*mut cublasLtMatrixLayout_t, cudaDataType, u64, u64, i64);
    cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t);
    cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t,
        *const c_void, usize);
    cublasLtMatmulPreferenceCreate(*mut cublasLtMatmulPreference_t);
    cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t);
    cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t,
        *const c_void, usize);
}

type GetSetting = unsafe extern "C" fn(
    *const cublasLtMatmulAlgo_t,
    cublasLtMatmulAlgoConfigAttributes_t,
    *mut c_void,
    usize,
    *mut usize,
) -> cublasStatus_t;

/// This is called only in versions with a faulty algorithm, so the doctor does not demand it.
pub static ALGORITHM_SETTING: LazyLock<Option<GetSetting>> = LazyLock::new(|| {
    // SAFETY: this is the signature that cublasLt.h gives the symbol.
    unsafe { LIBRARY.function("cublasLtMatmulAlgoConfigGetAttribute") }
});

//! The functions of cuDNN that telegpu calls.

use std::ffi::{CStr, c_char, c_void};

use cudarc::cudnn::sys::*;

/// Each release of cuDNN adds statuses, which cudarc's enum could not hold.
#[repr(transparent)]
pub struct Code(pub u32);

const NOT_INITIALIZED: Code = Code(cudnnStatus_t::CUDNN_STATUS_NOT_INITIALIZED as u32);

functions! {
    cudnn -> Code, else NOT_INITIALIZED;
    cudnnCreate(*mut cudnnHandle_t);
    cudnnDestroy(cudnnHandle_t);
    cudnnSetStream(cudnnHandle_t, cudaStream_t);
    cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, *mut cudnnBackendDescriptor_t);
    cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t);
    cudnnBackendSetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t,
        i64, *const c_void);
    cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t,
        i64, *mut i64, *mut c_void);
    cudnnBackendFinalize(cudnnBackendDescriptor_t);
    cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t);
}

/// Returns what cuDNN says about this thread's latest failure.
pub fn last_error() -> String {
    let mut text = [0_u8; 256];
    // SAFETY: this is the signature that cudnn_graph.h gives the symbol, and the length is the buffer's.
    unsafe {
        if let Some(read) =
            LIBRARY.function::<unsafe extern "C" fn(*mut c_char, usize)>("cudnnGetLastErrorString")
        {
            read(text.as_mut_ptr().cast(), text.len());
        }
    }
    CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().into_owned()
}

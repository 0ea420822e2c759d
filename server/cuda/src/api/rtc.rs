//! The functions of NVRTC that telegpu calls.

use std::ffi::c_char;

use cudarc::nvrtc::sys::*;

functions! {
    nvrtc -> nvrtcResult, else nvrtcResult::NVRTC_ERROR_INTERNAL_ERROR;
    nvrtcVersion(*mut i32, *mut i32);
    nvrtcGetNumSupportedArchs(*mut i32);
    nvrtcGetSupportedArchs(*mut i32);
    nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, i32, *const *const c_char,
        *const *const c_char);
    nvrtcDestroyProgram(*mut nvrtcProgram);
    nvrtcCompileProgram(nvrtcProgram, i32, *const *const c_char);
    nvrtcAddNameExpression(nvrtcProgram, *const c_char);
    nvrtcGetLoweredName(nvrtcProgram, *const c_char, *mut *const c_char);
    nvrtcGetProgramLogSize(nvrtcProgram, *mut usize);
    nvrtcGetProgramLog(nvrtcProgram, *mut c_char);
    nvrtcGetCUBINSize(nvrtcProgram, *mut usize);
    nvrtcGetCUBIN(nvrtcProgram, *mut c_char);
    nvrtcGetPTXSize(nvrtcProgram, *mut usize);
    nvrtcGetPTX(nvrtcProgram, *mut c_char);
}

//! The NVIDIA libraries that telegpu knows, with their names.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Library {
    Driver,
    Cublas,
    CublasLt,
    Nvrtc,
    Nvml,
    Curand,
    Cufft,
    Cusolver,
    Cusparse,
    Cudnn,
    Cupti,
}

use Library::*;

impl Library {
    pub const ALL: [Self; 11] =
        [Driver, Cublas, CublasLt, Nvrtc, Nvml, Curand, Cufft, Cusolver, Cusparse, Cudnn, Cupti];
    /// telegpu does not call these libraries. The doctor examines them for other programs' sake.
    pub const OPTIONAL: [Self; 5] = [Curand, Cufft, Cusolver, Cusparse, Cupti];

    pub fn name(self) -> &'static str {
        self.names().0
    }

    /// Returns the part of the file's name between `lib` and `.so`.
    pub fn stem(self) -> &'static str {
        self.names().1
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Driver => ("driver", "cuda"),
            Cublas => ("cuBLAS", "cublas"),
            CublasLt => ("cuBLASLt", "cublasLt"),
            Nvrtc => ("NVRTC", "nvrtc"),
            Nvml => ("NVML", "nvidia-ml"),
            Curand => ("cuRAND", "curand"),
            Cufft => ("cuFFT", "cufft"),
            Cusolver => ("cuSOLVER", "cusolver"),
            Cusparse => ("cuSPARSE", "cusparse"),
            Cudnn => ("cuDNN", "cudnn"),
            Cupti => ("CUPTI", "cupti"),
        }
    }
}

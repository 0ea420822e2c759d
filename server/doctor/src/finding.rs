//! Findings, and their stable codes. `docs/reference/doctor.md` lists the codes.

use std::fmt;

/// One thing that the doctor found. Its message and its remedy have no full stop at their end.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub message: String,
    pub remedy: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    Info,
    Warning,
    Error,
}

impl Finding {
    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}. {}", self.code, self.message, self.remedy)
    }
}

macro_rules! codes {
    ($($code:ident)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        pub enum Code { $($code,)* }

        #[cfg(test)]
        const ALL: &[Code] = &[$(Code::$code,)*];
    };
}

codes! {
    NO_NVIDIA CPU_BACKEND
    DRIVER_NOT_FOUND DRIVER_UNUSABLE DRIVER_IS_STUB DRIVER_TOO_OLD WSL_DRIVER_SHADOWED DRIVER_VERSION_MISMATCH
    COMPAT_UNSUPPORTED FABRIC_MANAGER_DOWN UVM_BROKEN NO_DEVICE DEVICES_HIDDEN DRIVER_INIT_FAILED
    CUBLAS_NOT_FOUND CUBLAS_UNUSABLE CUBLAS_MIXED CUBLASLT_INCOMPLETE CUBLASLT_OFF GEMMS_SERIALIZED
    CUDNN_MISSING CUDNN_TOO_OLD CUDNN_BROKEN CUDNN_MIXED CUDNN_OFF
    LIBRARY_NEWER_MAJOR LIBRARY_NEWER_MINOR LIBRARY_SHADOWED LIBS_EMPTY OPTIONAL_LIBRARY_MISSING OPTIONAL_LIBRARY_BROKEN
    NVML_UNAVAILABLE NVRTC_MISSING NVRTC_BROKEN HEADERS_MISSING PRECISION_OVERRIDE
    CARD_NEWER_THAN_COMPILER CARD_TOO_OLD DEVICE_EXCLUSIVE DEVICE_TAKEN DEVICE_FULL DEVICE_THROTTLED ECC_ERRORS
    INVALID_IMAGE PTX_JIT_DISABLED PTX_COMPILER_MISSING
    SELF_TEST_FAILED PROBE_CRASHED PROBE_HUNG DEVICE_LEFT_OUT DEVICE_UNAVAILABLE RELOAD_FAILED
}

impl Code {
    pub fn info(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.at(Severity::Info, message, remedy)
    }

    pub fn warning(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.at(Severity::Warning, message, remedy)
    }

    pub fn error(self, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        self.at(Severity::Error, message, remedy)
    }

    pub fn at(self, severity: Severity, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { code: self, severity, message: message.into(), remedy: remedy.into() }
    }

    pub fn names(self, finding: &Finding) -> bool {
        finding.code == self
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_lists_every_code() {
        let page =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/doctor.md"))
                .unwrap();
        for code in super::ALL {
            assert!(page.contains(&format!("| `{code:?}` |")), "{code:?}");
        }
    }
}

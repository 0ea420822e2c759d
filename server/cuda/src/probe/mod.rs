//! Loads libraries to learn facts about them. Any of it may crash or hang, so it belongs in a child process.

mod driver;
mod library;
mod nvml;

pub use driver::{CardFacts, DriverFacts, examine_driver};
pub use library::{LibraryFacts, examine_library, make_handle};
pub(crate) use library::{loaded_blas_version, loaded_cudnn_version};
pub use nvml::{NvmlFacts, NvmlFailure, Telemetry, examine_nvml};

pub use crate::api::take_driver_status;
pub use crate::compiler::CompilerFacts;

//! `telegpu._native`: the Rust client behind blocking calls. The package's Python half builds the public API on it.

mod array;
mod connection;
mod engine;
mod error;
mod function;
mod graph;
mod host;
mod lease;
mod operation;
mod queue;
mod served;
mod tape;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    /// The client's own provider of cryptography needs a processor of the last ten years or so, and ring runs on any.
    #[pymodule_init]
    #[allow(deprecated, reason = "the other provider, aws-lc, needs more than a C compiler to build")]
    fn init(_module: &pyo3::Bound<pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        drop(rustls::crypto::ring::default_provider().install_default());
        Ok(())
    }

    #[pymodule_export]
    use crate::array::Handle;
    #[pymodule_export]
    use crate::connection::Connection;
    #[pymodule_export]
    use crate::engine::{after_fork, shut_down};
    #[pymodule_export]
    use crate::function::{Call, Frozen};
    #[pymodule_export]
    use crate::graph::{Graph, Inspection};
    #[pymodule_export]
    use crate::host::Host;
    #[pymodule_export]
    use crate::lease::Lease;
    #[pymodule_export]
    use crate::operation::Operation;
    #[pymodule_export]
    use crate::served::{Models, ServedModel};
    #[pymodule_export]
    use crate::tape::Tape;
    #[pymodule_export]
    use crate::torch::{Macro, Macros, contents_at, hold, replace_contents, view_of};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

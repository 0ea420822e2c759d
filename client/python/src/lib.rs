//! `telegpu._native`: the Rust client behind blocking calls. The package's Python half builds the public API on it.

mod connection;
mod definition;
mod engine;
mod error;
mod graph;
mod handle;
mod host;
mod lease;
mod queue;
mod served;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::connection::Connection;
    #[pymodule_export]
    use crate::definition::results_of;
    #[pymodule_export]
    use crate::engine::{after_fork, shut_down};
    #[pymodule_export]
    use crate::graph::{Graph, Inspection};
    #[pymodule_export]
    use crate::handle::Handle;
    #[pymodule_export]
    use crate::host::Host;
    #[pymodule_export]
    use crate::lease::Lease;
    #[pymodule_export]
    use crate::served::{Models, ServedModel};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

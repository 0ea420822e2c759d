//! `telegpu._native`: the Rust client behind blocking calls. The package's Python half gives it its manners.

mod connection;
mod definition;
mod engine;
mod error;
mod graph;
mod host;
mod lease;
mod served;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::connection::Connection;
    #[pymodule_export]
    use crate::definition::result_of;
    #[pymodule_export]
    use crate::engine::{after_fork, shut_down};
    #[pymodule_export]
    use crate::graph::{Graph, Inspection};
    #[pymodule_export]
    use crate::host::Host;
    #[pymodule_export]
    use crate::lease::{Handle, Lease};
    #[pymodule_export]
    use crate::served::{Models, ServedModel};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

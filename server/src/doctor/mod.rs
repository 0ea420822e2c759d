//! The doctor's three uses: the `command`, the `diagnosis` of a starting server, and the `service` for its callers.

pub mod command;
mod diagnosis;
mod examiner;
mod report;
mod service;

pub use diagnosis::{Diagnosis, USE_THE_CPU, choose_backend};
pub use examiner::Examiner;
pub use service::ServerDoctor;

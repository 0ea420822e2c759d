//! The doctor on the client's side. It checks the connection, asks the server to examine its own machine, and
//! measures the link between the two.

mod connection;
mod link;
mod local_gemm;
pub(crate) mod machine;
mod report;

pub use connection::check_connection;
pub use link::Link;
pub use report::Report;

//! Converts between protobuf messages and telegpu's checked types.

mod command;
mod edit;
pub mod error;
mod graph;
pub mod inference;
mod inspection;
mod reply;
pub mod tensor;

use telegpu_graph::{Reason, Result};

fn required<T>(field: Option<T>, name: &str) -> Result<T> {
    field.ok_or_else(|| {
        Reason::InvalidRequest
            .error(format!("{name} is missing, or of a kind that this version does not know"))
    })
}

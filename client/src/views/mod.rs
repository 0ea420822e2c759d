//! An [`Inspection`](crate::inspection::Inspection) as a table, as JSON, and as a picture.

mod drawing;
mod report;

pub use drawing::{dot, svg};
pub use report::{json, table};

//! An [`Inspection`](crate::inspection::Inspection) as a table, as JSON, and as a picture, and a served model as JSON.

mod drawing;
mod model;
mod report;

pub use drawing::{dot, svg};
pub use model::{model_json, model_state};
pub use report::{json, table};

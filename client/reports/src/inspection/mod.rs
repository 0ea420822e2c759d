//! A graph's inspection as tables, as JSON, and as a picture.

mod drawing;
mod json;
mod table;

pub use drawing::{dot, svg};
pub use json::json;
pub use table::{sources, table};

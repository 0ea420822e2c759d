//! The tester's report, as text, JSON, CSV or an HTML page.

mod contents;
mod csv;
mod html;
mod output;
mod plot;
mod summary;
mod text;

pub use contents::Report;
pub use output::OutputFlags;

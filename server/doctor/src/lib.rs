//! Finds out why a GPU does not work.
//!
//! A `survey` gathers `facts` by running each `probe` in a child process, and the `rules` turn them into findings.

mod facts;
mod finding;
mod hardware;
mod host;
pub mod probe;
mod prober;
pub mod rules;
mod survey;

pub use facts::Facts;
pub use finding::{Code, Finding, Severity};
pub use survey::{Survey, SurveyOptions};

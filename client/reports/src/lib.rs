//! What the `telegpu` command and the Python package tell people: the doctor's report, tables and drawings.

pub mod doctor;
mod history;
pub mod inspection;
mod login_line;
mod models;
mod table;
mod usage;

pub use doctor::machine::{findings_text, machine_text};
pub use history::{history_csv, history_json, history_table};
pub use login_line::login_line;
pub use models::{model_json, model_notes, models_table, versions_text};
pub use usage::{UsageSample, usage_json, usage_tables};

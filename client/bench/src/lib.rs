//! The load tester behind `telegpu bench`.
//!
//! One of the `workloads` and its settings make a `script` of requests. `load` sends them to the server, and `check`
//! looks at some of the answers. `run` turns the measurements into figures, and `report` writes them out.

mod baseline;
mod check;
mod command;
pub mod graph_file;
mod http;
mod input_cache;
mod lines;
mod load;
mod replay;
mod report;
mod run;
mod script;
mod search;
mod stop;
mod sweep;
mod target;
mod thresholds;
mod units;
mod values;
mod workloads;

pub use command::{Command, Ending, run};
pub use target::Server;

//! Finds out why a GPU does not work. `survey` gathers facts in child processes, `rules` turns them into
//! findings, and `report` lays them out. `telegpud doctor`, the RPC and the server's start share all three.

mod code;
pub mod command;
mod facts;
mod hardware;
mod host;
mod probe;
mod remote;
mod report;
mod rules;
mod start;
mod survey;

pub use code::Code;
pub use remote::Examiner;
pub use start::{Diagnosis, USE_THE_CPU, choose_backend};

//! The process that owns one device. It is synchronous: one thread takes requests from the front, puts them on
//! streams, and reports each as it finishes.
//!
//! `process` starts it, and `requests` is its loop. A run goes through `launch`, which finds its plan in the `cache`,
//! and then through `runs`, which puts each of its segments on one of the `streams`.

mod cache;
mod copy;
mod core_dumps;
mod disposal;
mod edit;
mod graphs;
mod host;
mod inspect;
mod instances;
mod key;
mod launch;
mod loading;
mod memory;
mod meter;
mod planning;
mod plans;
mod prepared;
mod process;
mod repeats;
mod requests;
mod runs;
mod settling;
mod streams;
mod tensors;
mod tuning;
mod verdict;
mod worker;

pub use core_dumps::disable_core_dumps;
pub use process::main;

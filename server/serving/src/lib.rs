//! Served models: named graphs whose weights all users share.
//!
//! A version is found in the `folder`, and read with its `config` into a `model`, whose `layout` says which axes
//! may be batched and padded. A `trial` shows whether the config changes its results. Each of its devices then gets
//! a `replica`. A request is checked by `served`, waits in the `queue`, and runs in a `batch`, which `packing` puts
//! together and takes apart.

mod batch;
mod check;
mod classes;
mod config;
mod folder;
mod host;
mod layout;
mod model;
mod models;
mod packing;
mod parameters;
mod probe;
mod queue;
mod replica;
mod sequence;
mod served;
mod signature;
mod statistics;
mod trial;

pub use check::{Checked, check_folder};
pub use layout::Port;
pub use models::Models;
pub use served::Served;

//! Served models: named graphs whose weights all users share.
//!
//! A version is found in the `folder`, and `reading` makes a `model` of it with its `config`. Its `layout` says which
//! axes may be batched and padded. A `trial` shows whether the config changes its results. Each of its devices then
//! gets a `replica`.
//!
//! A request has tensors, which `infer` checks, or else `text`. Either way it becomes calls, which `served` admits.
//! A call waits in the `queue`, and runs in a `batch`, which `packing` puts together and takes apart.

mod batch;
mod batch_tokens;
mod check;
mod classes;
mod config;
mod folder;
mod host;
mod infer;
mod layout;
mod model;
mod models;
mod packing;
mod parameters;
mod probe;
mod queue;
mod reading;
mod replica;
mod requester;
mod sequence;
mod served;
mod signature;
mod statistics;
pub mod text;
mod text_model;
mod token_buckets;
mod tokenizer;
mod trial;
mod weight;

pub use check::{Checked, check_folder};
pub use layout::Port;
pub use models::Models;
pub use requester::Requester;
pub use served::Served;

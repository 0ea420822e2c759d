//! The passes that turn a graph into a plan. `pipeline` runs them in order.

mod batch;
mod channels_last;
mod donation;
mod epilogues;
mod fuse;
mod lower;
mod memory;
mod merge;
mod merged_heads;
mod merged_products;
mod nested_reductions;
mod ordering;
mod pipeline;
mod schedule;
mod segments;
mod simplify;
mod storage;
mod timeline;

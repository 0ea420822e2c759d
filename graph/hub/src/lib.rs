//! Builds graphs from model folders as the Hugging Face hub has them. It reads only data, and runs no code of theirs.
//!
//! A `folder` has Transformers' `config`, a `checkpoint` of weights, and perhaps the files of `sentence`-transformers.
//! One of the `architectures` writes the layers into a `network`, and `pooling` and the `modules` end it.

mod architectures;
mod checkpoint;
mod config;
mod files;
mod folder;
mod modules;
mod network;
mod pooling;
mod rotary;
mod sentence;
mod text_settings;
mod tokens;
mod weight;
mod word_pieces;

pub use folder::{Built, HubFolder, ONNX_FILE, SENTENCE_OUTPUT, Scores, Task};
pub use modules::{EMBEDDING, UNNORMALIZED};
pub use text_settings::TextSettings;
pub use tokens::{SPAN, Sequence, TOKEN_FIELDS, Vocabulary};
pub use weight::Weight;

//! Models that take text.

mod batches;
mod command;
mod folders;
mod guards;
mod http;
pub mod hub;
mod routes;

use super::Shop;
use crate::support::Backend;
use hub::OwnedFiles;

fn borrowed(files: &OwnedFiles) -> Vec<(&str, &[u8])> {
    files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect()
}

/// Returns the files of an embedder called `e` with these settings, and of a reranker called `r`.
fn both_models(settings: &str) -> OwnedFiles {
    let own = [("e/model.toml".to_owned(), settings.as_bytes().to_vec())];
    [hub::files("e", false), hub::files("r", true), own.into()].concat()
}

fn shop(backend: Backend, flags: &str, settings: &str) -> Shop {
    Shop::start(backend, flags, &borrowed(&both_models(settings)))
}

/// Makes up a text of so many words.
fn text(seed: usize, words: usize) -> String {
    Vec::from_iter((0..words).map(|at| ["a", "b", "c", "d", "?"][(seed + at * (seed / 5 + 1)) % 5])).join(" ")
}

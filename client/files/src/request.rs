//! What the readers of all formats are told about the file that they read.

use telegpu_graph::DType;

use crate::hints::Hints;
use crate::messages::note;

/// One file, and what the caller wants of it.
pub struct Request<'a> {
    pub path: &'a str,
    pub name: Option<&'a str>,
    /// The wanted type names the type of raw bytes, and keeps integers in text exact.
    pub wanted: Option<DType>,
    pub hints: &'a Hints,
}

impl Request<'_> {
    pub fn label(&self) -> &str {
        if self.path == "-" { "standard input" } else { self.path }
    }

    pub fn note(&self, text: impl std::fmt::Display) {
        note(format_args!("{}: {text}", self.label()));
    }
}

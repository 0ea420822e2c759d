//! What the commands tell the user besides their results.

use telegpu_graph::{printable, say};

/// A mistake in the command line that the parser cannot see. It makes the exit status 2.
#[derive(Debug)]
pub struct UsageError(pub String);

impl std::fmt::Display for UsageError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for UsageError {}

/// Prints a remark on stderr, where it does not mix with a result.
pub fn note(text: impl std::fmt::Display) {
    say(format_args!("note: {}", printable(&text.to_string())));
}

//! Finds the quickest of the algorithms that a library offers for a problem, and remembers it.

mod choices;
mod race;

pub use choices::{Algorithms, Choices, Records};
pub use race::{Bench, LONGEST_CALL};

//! The two kinds of program that a recorder serves.

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    /// A failed write leaves its error in the array, and launches are short, so that the device starts soon.
    Arrays,
    /// A failed write leaves the array as it was, and its error is raised once. A launch has room for a whole step.
    Training,
}

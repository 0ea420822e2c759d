//! What a launch hands to the code that calls cuBLASLt or cuBLAS.

use super::tiling::Problem;

/// One call of the library, with its device addresses.
pub(super) struct Call {
    pub problem: Problem,
    pub a: u64,
    pub b: u64,
    pub c: u64,
    pub output: u64,
    pub bias: Option<u64>,
    /// Alpha and beta, each in the low bytes of a word.
    pub scalars: [u64; 2],
    pub workspace: u64,
}

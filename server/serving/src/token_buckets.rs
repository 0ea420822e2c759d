//! The sizes that batches of packed texts are rounded up to.

/// A bucket has a row for so many of its tokens. Shorter texts are rare, and each row has to be computed.
const TOKENS_PER_ROW: u64 = 4;
const SMALLEST: u64 = 16;

/// Gives the counts of tokens in ascending order, without end. Where a batch is small, a launch's fixed costs hide the
/// filling. The steps shrink from there on, until they are at most a quarter.
pub fn token_counts() -> impl Iterator<Item = u64> {
    std::iter::successors(Some(SMALLEST), |&count| {
        let steps_to_double = match count {
            ..128 => 1,
            128..1024 => 2,
            _ => 4,
        };
        count.checked_add((1 << count.ilog2()) / steps_to_double)
    })
}

pub fn rows_for(tokens: u64, max_rows: u64) -> u64 {
    (tokens / TOKENS_PER_ROW).clamp(1, max_rows)
}

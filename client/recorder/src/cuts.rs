//! Decides where a long run of operations is cut into launches.
//!
//! Only the operations decide, and never a clock. A cut falls where the latest operations are the same as at an earlier point,
//! so that each launch of a loop has whole turns of it, and is the same graph as the one before.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use crate::manner::Manner;
use crate::program::{Kind, Value};

/// With fewer values, the cost of a launch would show beside that of recording them.
const FEWEST_VALUES: usize = 256;
const MOST_VALUES: usize = 4096;
/// Training marks the end of each step itself, so these bounds are only for loops that have no optimiser.
const TRAINING_VALUES: [usize; 2] = [32_768, 49_152];
/// A tape keeps the uploads that it reads, so this bounds what a program that has dropped them still holds.
const MOST_UPLOADED_BYTES: u64 = 16 << 20;
/// A batch must not cut its step.
const TRAINING_UPLOADED_BYTES: u64 = 256 << 20;
/// The history covers eight operations, with this many bits for each.
const BITS_PER_OPERATION: u32 = 8;
/// A program whose launches are new graphs so many times in a row does not repeat itself, as with random branches.
const MOST_MISSES: u32 = 64;
/// Its next launches are then so short that they do repeat. Each time that this happens, there are twice as many.
const SHORT_VALUES: usize = 8;
const FIRST_SHORT_LAUNCHES: u64 = 16_384;

#[derive(Default)]
pub(crate) struct Cuts {
    misses: u32,
    short_launches_left: u64,
    short_spells: u32,
    history: u64,
    history_at_start: u64,
    /// The history at the first point where a cut was allowed. It finds a loop that began after the tape did.
    landmark: Option<u64>,
    seen_values: usize,
    pub uploaded_bytes: u64,
    words: Vec<u64>,
}

impl Cuts {
    /// Takes in the values that are new since the last call, and says whether to cut behind them.
    pub fn is_due(&mut self, values: &[Value], manner: Manner) -> bool {
        let [fewest, most] =
            if manner == Manner::Training { TRAINING_VALUES } else { [FEWEST_VALUES, MOST_VALUES] };
        if !self.take_in(values) {
            return false;
        }
        let most_bytes =
            if manner == Manner::Training { TRAINING_UPLOADED_BYTES } else { MOST_UPLOADED_BYTES };
        if values.len() >= most || self.uploaded_bytes > most_bytes {
            return true;
        }
        if self.short_launches_left > 0 && manner == Manner::Arrays {
            return values.len() >= SHORT_VALUES;
        }
        if values.len() < fewest {
            return false;
        }
        let is_at_landmark = self.landmark == Some(self.history);
        self.landmark.get_or_insert(self.history);
        is_at_landmark || self.history == self.history_at_start
    }

    /// Starts over for a new tape, after the one that had these values.
    pub fn restart(&mut self, values: &[Value]) {
        self.take_in(values);
        self.history_at_start = self.history;
        self.landmark = None;
        self.seen_values = 0;
        self.uploaded_bytes = 0;
    }

    pub fn note_launch(&mut self, values: usize, is_new_graph: bool) {
        self.short_launches_left = self.short_launches_left.saturating_sub(1);
        self.misses = if is_new_graph && values >= FEWEST_VALUES { self.misses + 1 } else { 0 };
        if self.misses == MOST_MISSES {
            self.short_launches_left = FIRST_SHORT_LAUNCHES << self.short_spells.min(32);
            self.short_spells += 1;
        }
    }

    fn take_in(&mut self, values: &[Value]) -> bool {
        let new = &values[self.seen_values..];
        // What is an input depends on where the last cut fell, so it must not decide the next.
        for value in new.iter().filter(|value| !matches!(value.kind, Kind::Input(..))) {
            self.words.clear();
            value.describe(&mut self.words);
            self.history = (self.history << BITS_PER_OPERATION) ^ FixedState::default().hash_one(&self.words);
        }
        self.seen_values = values.len();
        !new.is_empty()
    }
}

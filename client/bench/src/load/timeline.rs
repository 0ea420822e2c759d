//! Each second's figures. A histogram is dropped once its second is over, so a long run stays small.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;

use super::recorder::Recorder;
use super::tally::{Figures, Tally};

/// A shorter end of a run joins the second before it, as its rate alone would be noise.
const SHORTEST_ROW: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize)]
pub struct Second {
    /// Seconds are counted from 0.
    pub second: u64,
    #[serde(flatten)]
    pub figures: Figures,
}

#[derive(Default)]
pub struct Timeline(Vec<Second>);

impl Timeline {
    pub fn latest(&self) -> Option<&Figures> {
        self.0.last().map(|second| &second.figures)
    }

    fn covered(&self) -> Duration {
        Duration::from_secs(self.0.len() as u64)
    }

    pub fn advance(&mut self, recorders: &[Arc<Mutex<Recorder>>], elapsed: Duration) {
        while self.covered() + Duration::from_secs(1) + SHORTEST_ROW <= elapsed {
            self.push(recorders, self.0.len() as u64 + 1, Duration::from_secs(1));
        }
    }

    pub fn finish(mut self, recorders: &[Arc<Mutex<Recorder>>], elapsed: Duration) -> Vec<Second> {
        self.advance(recorders, elapsed);
        let has_rest = recorders.iter().any(|recorder| !recorder.lock().seconds.is_empty());
        if has_rest || elapsed > self.covered() {
            self.push(recorders, u64::MAX, elapsed.saturating_sub(self.covered()));
        }
        self.0
    }

    fn push(&mut self, recorders: &[Arc<Mutex<Recorder>>], end: u64, span: Duration) {
        let mut sum = Tally::coarse();
        for recorder in recorders {
            let taken = Vec::from_iter(recorder.lock().seconds.extract_if(..end, |_, _| true));
            for (_, tally) in &taken {
                sum.add(tally);
            }
        }
        self.0.push(Second { second: self.0.len() as u64, figures: sum.figures(span) });
    }
}

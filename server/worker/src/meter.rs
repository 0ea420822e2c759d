//! Divides the device's time among the runs that shared it.

use std::time::{Duration, Instant};

use crate::messages::LONG_RUN;

/// Runs on several streams each measure the time that they spent together. Their bills add up to no
/// more than the time for which the device was busy.
#[derive(Default)]
pub struct Meter {
    runs: usize,
    long_runs: usize,
    read_at: Option<Instant>,
    unbilled: Duration,
}

impl Meter {
    pub fn start(&mut self, now: Instant, is_long: bool) {
        if self.runs == 0 {
            (self.read_at, self.unbilled) = (Some(now), Duration::ZERO);
        }
        self.runs += 1;
        self.long_runs += usize::from(is_long);
    }

    pub fn finish(&mut self, now: Instant, is_long: bool, measured: Duration) -> Duration {
        self.unbilled += self.read_at.replace(now).map_or(Duration::ZERO, |earlier| now - earlier);
        let bill = measured.min(self.unbilled);
        self.unbilled -= bill;
        self.runs -= 1;
        self.long_runs -= usize::from(is_long);
        if self.long_runs == 0 {
            // The gaps between runs are nobody's, and must not pile up.
            self.unbilled = self.unbilled.min(LONG_RUN);
        }
        bill
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs that all start at 0, each with the millisecond at which it ends and those that it measured.
    fn bills(runs: &[(u64, u64)]) -> Vec<u128> {
        let (mut meter, start, time) = (Meter::default(), Instant::now(), Duration::from_millis);
        runs.iter().for_each(|&(_, measured)| meter.start(start, time(measured) > LONG_RUN));
        let bill = |&(end, measured)| {
            meter.finish(start + time(end), time(measured) > LONG_RUN, time(measured)).as_millis()
        };
        runs.iter().map(bill).collect()
    }

    #[test]
    fn no_moment_is_billed_twice() {
        assert_eq!(bills(&[(4, 4), (9, 5)]), [4, 5], "one after the other");
        assert_eq!(bills(&[(8, 8), (8, 8), (9, 9)]), [8, 0, 1], "side by side");
        assert_eq!(bills(&[(400, 3), (1000, 1000)]), [3, 997], "in the midst of a long one");
    }
}

//! Divides the device's time among the runs that shared it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use telegpu_ipc::messages::LONG_RUN;

/// Bills runs for device time. Runs that overlap on several streams each measure the time that they shared,
/// so their bills are capped to add up to no more than the time for which the device was busy.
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
            self.read_at = Some(now);
            self.unbilled = Duration::ZERO;
        }
        self.runs += 1;
        self.long_runs += usize::from(is_long);
    }

    pub fn has_runs(&self) -> bool {
        self.runs > 0
    }

    pub fn has_long_runs(&self) -> bool {
        self.long_runs > 0
    }

    pub fn finish(&mut self, now: Instant, is_long: bool, measured: Duration) -> Duration {
        self.unbilled += self.read_at.replace(now).map_or(Duration::ZERO, |earlier| now - earlier);
        let bill = measured.min(self.unbilled);
        self.unbilled -= bill;
        self.runs -= 1;
        self.long_runs -= usize::from(is_long);
        if self.long_runs == 0 {
            // No user is billed for the gaps between runs, so those must not pile up as unbilled time.
            self.unbilled = self.unbilled.min(LONG_RUN);
        }
        bill
    }
}

/// The average time of one run of a plan while nobody else uses the device.
///
/// Beside another user's work a run takes longer, as that work empties the cache and lowers the clock. The
/// extra time is not billed.
#[derive(Default)]
pub struct Pace(Cell<Option<Duration>>);

impl Pace {
    /// At least this fraction of a measured time is billed, since a run can also be slower because of its own data.
    const LEAST_SHARE: f64 = 0.8;
    const RUNS_REMEMBERED: u32 = 16;

    pub fn note_alone(&self, measured: Duration) {
        let blend = |pace: Duration| (pace * (Self::RUNS_REMEMBERED - 1) + measured) / Self::RUNS_REMEMBERED;
        self.0.set(Some(self.0.get().map_or(measured, blend)));
    }

    /// Returns the fraction to bill of a run that was measured beside other users' work.
    pub fn own_share(&self, measured: Duration) -> f64 {
        let pace = self.0.get().filter(|&pace| pace < measured);
        pace.map_or(1.0, |pace| pace.div_duration_f64(measured).max(Self::LEAST_SHARE))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the bills of runs that all start at 0. Each run is given as its end and its measured time, in
    /// milliseconds.
    fn bills(runs: &[(u64, u64)]) -> Vec<u128> {
        let mut meter = Meter::default();
        let start = Instant::now();
        let time = Duration::from_millis;
        runs.iter().for_each(|&(_, measured)| meter.start(start, time(measured) > LONG_RUN));
        let bill = |&(end, measured)| {
            meter.finish(start + time(end), time(measured) > LONG_RUN, time(measured)).as_millis()
        };
        runs.iter().map(bill).collect()
    }

    #[test]
    fn being_slowed_by_others_is_not_billed() {
        let pace = Pace::default();
        let time = Duration::from_secs;
        assert_eq!(pace.own_share(time(100)), 1.0, "it has never run alone");
        pace.note_alone(time(90));
        assert_eq!([0, 80, 100, 1000].map(|measured| pace.own_share(time(measured))), [1.0, 1.0, 0.9, 0.8]);
    }

    #[test]
    fn no_moment_is_billed_twice() {
        assert_eq!(bills(&[(4, 4), (9, 5)]), [4, 5], "one after the other");
        assert_eq!(bills(&[(8, 8), (8, 8), (9, 9)]), [8, 0, 1], "side by side");
        assert_eq!(bills(&[(400, 3), (1000, 1000)]), [3, 997], "in the midst of a long one");
    }
}

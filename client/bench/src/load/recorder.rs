//! Records the outcomes of one thread's requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use telegpu_client::{Error, Reason};

use super::tally::{Cause, Tally};
use crate::workloads::Case;

/// A request that was still in flight when the tester stopped waiting is counted under this reason.
const UNANSWERED: &str = "UNANSWERED";

pub struct Request {
    pub case: usize,
    pub due: Instant,
    pub sent: Instant,
    /// This part of the time from `due` to `sent` is the tester's fault, and not the server's.
    pub tester_delay: Duration,
}

pub struct Recorder {
    start: Instant,
    pub totals: Totals,
    /// Requests are counted here under the second in which they ended, until the timeline takes that second.
    pub seconds: BTreeMap<u64, Tally>,
    pub next_check: Instant,
}

pub struct Totals {
    pub all: Tally,
    /// Each token's requests are counted under the token's line in its file.
    pub tokens: BTreeMap<usize, Tally>,
    pub errors: BTreeMap<&'static str, Cause>,
    pub shed: BTreeMap<&'static str, Cause>,
    pub unsent: u64,
    /// This and the following times are sums over the requests that succeeded.
    pub latency: Duration,
    pub held_back: Duration,
    pub tester_delay: Duration,
    pub device_time: Duration,
}

impl Totals {
    fn new() -> Self {
        Self {
            all: Tally::fine(),
            tokens: BTreeMap::new(),
            errors: BTreeMap::new(),
            shed: BTreeMap::new(),
            unsent: 0,
            latency: Duration::ZERO,
            held_back: Duration::ZERO,
            tester_delay: Duration::ZERO,
            device_time: Duration::ZERO,
        }
    }

    pub fn of(recorders: &[Arc<Mutex<Recorder>>]) -> Self {
        let mut sum = Self::new();
        for recorder in recorders {
            sum.add(&recorder.lock().totals);
        }
        sum
    }

    fn add(&mut self, other: &Self) {
        self.all.add(&other.all);
        for (&line, tally) in &other.tokens {
            self.tokens.entry(line).or_insert_with(Tally::coarse).add(tally);
        }
        for (causes, others) in [(&mut self.errors, &other.errors), (&mut self.shed, &other.shed)] {
            for (reason, cause) in others {
                count_cause(causes, reason, cause.count, || cause.first_message.clone());
            }
        }
        self.unsent += other.unsent;
        self.latency += other.latency;
        self.held_back += other.held_back;
        self.tester_delay += other.tester_delay;
        self.device_time += other.device_time;
    }
}

fn count_cause(
    causes: &mut BTreeMap<&'static str, Cause>,
    reason: &'static str,
    count: u64,
    message: impl FnOnce() -> String,
) {
    causes.entry(reason).or_insert_with(|| Cause { count: 0, first_message: message() }).count += count;
}

impl Recorder {
    pub fn new(start: Instant) -> Self {
        Self { start, totals: Totals::new(), seconds: BTreeMap::new(), next_check: start }
    }

    /// The clock is read under the recorder's lock, so nothing arrives for a second that the timeline has taken.
    fn count(&mut self, token_line: Option<usize>, change: impl Fn(&mut Tally, Instant)) -> Instant {
        let now = Instant::now();
        change(&mut self.totals.all, now);
        change(self.seconds.entry((now - self.start).as_secs()).or_insert_with(Tally::coarse), now);
        if let Some(line) = token_line {
            change(self.totals.tokens.entry(line).or_insert_with(Tally::coarse), now);
        }
        now
    }

    /// Counts a request that succeeded, and gives the time at which it was counted.
    pub fn succeeded(
        &mut self,
        request: &Request,
        case: &Case,
        device_time: Duration,
        token_line: Option<usize>,
    ) -> Instant {
        let now = self.count(token_line, |tally, now| {
            tally.succeeded += 1;
            tally.flops += case.flops;
            tally.bytes += case.bytes as f64;
            tally.waited(now - request.due, 1);
        });
        self.totals.latency += now - request.due;
        self.totals.held_back += request.sent - request.due;
        self.totals.tester_delay += request.tester_delay;
        self.totals.device_time += device_time.min(now - request.sent);
        now
    }

    /// A refusal is quick, so its latency would flatter the server, and is left out.
    pub fn failed(&mut self, error: &Error, token_line: Option<usize>) {
        let is_shed = error.reason() == Reason::QueueFull;
        self.count(token_line, |tally, _| if is_shed { tally.shed += 1 } else { tally.errors += 1 });
        let causes = if is_shed { &mut self.totals.shed } else { &mut self.totals.errors };
        count_cause(causes, error.reason().name(), 1, || error.to_string());
    }

    /// This and `unsent` count the time waited so far, so that a stall at the end of a run shows too.
    pub fn unanswered(&mut self, request: &Request, token_line: Option<usize>) {
        self.count(token_line, |tally, now| {
            tally.errors += 1;
            tally.waited(now - request.due, 1);
        });
        count_cause(&mut self.totals.errors, UNANSWERED, 1, || {
            "no answer had come when the tester stopped waiting, after --drain or an interrupt".to_owned()
        });
    }

    pub fn unsent(&mut self, due: Instant, count: u64) {
        self.totals.unsent += count;
        self.totals.all.waited(due.elapsed(), count);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shed_load_is_no_error_and_threads_add_up_by_reason() {
        let recorders = [(); 2].map(|()| Arc::new(Mutex::new(Recorder::new(Instant::now()))));
        for (thread, reason) in [(0, Reason::QueueFull), (1, Reason::QueueFull), (1, Reason::OutOfMemory)] {
            recorders[thread].lock().failed(&reason.error("no"), None);
        }
        let totals = Totals::of(&recorders);
        let figures = totals.all.figures(Duration::from_secs(1));
        assert_eq!((figures.requests, figures.errors, figures.shed), (3, 1, 2));
        assert_eq!((totals.errors.len(), totals.errors["OUT_OF_MEMORY"].count), (1, 1));
        assert_eq!((totals.shed["QUEUE_FULL"].count, figures.latency_us.is_none()), (2, true));
    }
}

//! Records the outcomes of one thread's requests.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use telegpu_client::{Error, Reason};

use super::tally::{Cause, Tally};
use crate::workloads::{Answer, Case};

/// A request that was still in flight when the tester stopped waiting is counted under this reason.
const UNANSWERED: &str = "UNANSWERED";

pub struct Request {
    pub case: usize,
    /// The part of a mix under which it is counted, and the line of its token.
    pub part: Option<usize>,
    pub token_line: Option<usize>,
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
    /// When the first request failed, of those since the latest success.
    failing_since: Option<Instant>,
}

pub struct Totals {
    pub all: Tally,
    /// Each token's requests are counted under the token's line in its file.
    pub tokens: BTreeMap<usize, Tally>,
    pub parts: BTreeMap<usize, Tally>,
    pub errors: BTreeMap<&'static str, Cause>,
    pub shed: BTreeMap<&'static str, Cause>,
    /// How many requests ran in a batch of each size.
    pub batch_sizes: BTreeMap<u64, u64>,
    pub unsent: u64,
    pub longest_outage: Duration,
    /// This and the following times are sums over the requests that have a latency.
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
            parts: BTreeMap::new(),
            errors: BTreeMap::new(),
            shed: BTreeMap::new(),
            batch_sizes: BTreeMap::new(),
            unsent: 0,
            longest_outage: Duration::ZERO,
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
        for (tallies, others) in [(&mut self.tokens, &other.tokens), (&mut self.parts, &other.parts)] {
            for (&key, tally) in others {
                tallies.entry(key).or_insert_with(Tally::coarse).add(tally);
            }
        }
        for (causes, others) in [(&mut self.errors, &other.errors), (&mut self.shed, &other.shed)] {
            for (reason, cause) in others {
                count_cause(causes, reason, cause.count, || cause.first_message.clone());
            }
        }
        for (&size, count) in &other.batch_sizes {
            *self.batch_sizes.entry(size).or_default() += count;
        }
        self.unsent += other.unsent;
        self.longest_outage = self.longest_outage.max(other.longest_outage);
        self.latency = self.latency.saturating_add(other.latency);
        self.held_back = self.held_back.saturating_add(other.held_back);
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
        Self {
            start,
            totals: Totals::new(),
            seconds: BTreeMap::new(),
            next_check: start,
            failing_since: None,
        }
    }

    /// The clock is read under the recorder's lock, so nothing arrives for a second that the timeline has taken.
    fn count(&mut self, request: &Request, change: impl Fn(&mut Tally, Instant)) -> Instant {
        let now = Instant::now();
        change(&mut self.totals.all, now);
        change(self.seconds.entry((now - self.start).as_secs()).or_insert_with(Tally::coarse), now);
        for (tallies, key) in
            [(&mut self.totals.tokens, request.token_line), (&mut self.totals.parts, request.part)]
        {
            if let Some(key) = key {
                change(tallies.entry(key).or_insert_with(Tally::coarse), now);
            }
        }
        now
    }

    /// Counts a request together with its latency.
    fn count_timed(&mut self, request: &Request, change: impl Fn(&mut Tally)) -> Instant {
        let now = self.count(request, |tally, now| {
            change(tally);
            tally.waited(now - request.due, 1);
        });
        self.totals.latency += now - request.due;
        self.totals.held_back += request.sent - request.due;
        now
    }

    /// Counts a request that succeeded, and gives the time at which it was counted.
    pub fn succeeded(&mut self, request: &Request, case: &Case, answer: &Answer) -> Instant {
        let now = self.count_timed(request, |tally| {
            tally.succeeded += 1;
            tally.flops += case.flops;
            tally.bytes += case.bytes as f64;
            tally.tokens += case.tokens as f64;
        });
        if let Some(size) = answer.batch_size {
            *self.totals.batch_sizes.entry(size).or_default() += 1;
        }
        self.totals.tester_delay += request.tester_delay;
        self.totals.device_time += answer.device_time.min(now - request.sent);
        if let Some(since) = self.failing_since.take() {
            self.totals.longest_outage = self.totals.longest_outage.max(now - since);
        }
        now
    }

    /// A refusal is quick, so its latency would flatter the server, and is left out. That of a timeout counts.
    pub fn failed(&mut self, request: &Request, error: &Error) {
        let reason = error.reason();
        let now = match reason {
            Reason::QueueFull => {
                self.count(request, |tally, _| tally.shed += 1);
                return count_cause(&mut self.totals.shed, reason.name(), 1, || error.to_string());
            }
            Reason::DeadlineExceeded => self.count_timed(request, |tally| tally.errors += 1),
            _ => self.count(request, |tally, _| tally.errors += 1),
        };
        count_cause(&mut self.totals.errors, reason.name(), 1, || error.to_string());
        let since = *self.failing_since.get_or_insert(now);
        self.totals.longest_outage = self.totals.longest_outage.max(now - since);
    }

    /// This and `unsent` count the time waited so far, so that a stall at the end of a run shows too.
    pub fn unanswered(&mut self, request: &Request) {
        self.count_timed(request, |tally| tally.errors += 1);
        count_cause(&mut self.totals.errors, UNANSWERED, 1, || {
            "no answer had come when the tester stopped waiting, after --drain or an interrupt".to_owned()
        });
    }

    pub fn unsent(&mut self, due: Instant, count: u64) {
        let waited = due.elapsed();
        self.totals.unsent += count;
        self.totals.all.waited(waited, count);
        let all_waited = Duration::try_from_secs_f64(waited.as_secs_f64() * count as f64).unwrap_or_default();
        self.totals.latency = self.totals.latency.saturating_add(all_waited);
        self.totals.held_back = self.totals.held_back.saturating_add(all_waited);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shed_load_is_no_error_and_threads_add_up_by_reason() {
        let recorders = [(); 2].map(|()| Arc::new(Mutex::new(Recorder::new(Instant::now()))));
        let now = Instant::now();
        let request = Request {
            case: 0,
            part: None,
            token_line: None,
            due: now,
            sent: now,
            tester_delay: Duration::ZERO,
        };
        for (thread, reason) in [(0, Reason::QueueFull), (1, Reason::QueueFull), (1, Reason::OutOfMemory)] {
            recorders[thread].lock().failed(&request, &reason.error("no"));
        }
        let totals = Totals::of(&recorders);
        let figures = totals.all.figures(Duration::from_secs(1));
        assert_eq!((figures.requests, figures.errors, figures.shed), (3, 1, 2));
        assert_eq!((totals.errors.len(), totals.errors["OUT_OF_MEMORY"].count), (1, 1));
        assert_eq!((totals.shed["QUEUE_FULL"].count, figures.latency_us.is_none()), (2, true));
    }
}

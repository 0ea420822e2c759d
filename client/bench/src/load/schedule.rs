//! When a client's requests are due. It is computed as it goes, so a backlog takes no memory.

use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::plan::Pace;

/// A backlog is counted in this many groups at most.
const BACKLOG_GROUPS: u64 = 1000;
/// The runtime's timer can be late by this much.
const COARSE_TIMER: Duration = Duration::from_millis(2);
/// A sleeping thread can wake late by about this much.
const FINE_TIMER: Duration = Duration::from_micros(250);

pub struct Schedule<'a> {
    pace: Pace,
    times: &'a [f64],
    client: u64,
    clients: u64,
    sent: u64,
    /// All clients together send at most this many requests.
    requests: u64,
    random: SmallRng,
    /// The next request is due this many seconds after the start.
    due: f64,
}

impl<'a> Schedule<'a> {
    pub fn new(pace: Pace, times: &'a [f64], client: usize, clients: usize, seed: u64) -> Self {
        let client = client as u64;
        let clients = clients as u64;
        let random = SmallRng::seed_from_u64(seed.rotate_left(32) ^ client);
        let mut schedule =
            Self { pace, times, client, clients, sent: 0, requests: u64::MAX, random, due: 0.0 };
        schedule.due = schedule.next_due();
        schedule
    }

    pub fn up_to(self, requests: Option<u64>) -> Self {
        Self { requests: requests.unwrap_or(u64::MAX), ..self }
    }

    /// Gives how many more requests this client may send.
    fn left(&self) -> u64 {
        self.requests.saturating_sub(self.number()).div_ceil(self.clients)
    }

    /// Gives the next request's number among those of all clients.
    fn number(&self) -> u64 {
        self.sent * self.clients + self.client
    }

    fn next_due(&mut self) -> f64 {
        match self.pace {
            Pace::Closed => 0.0,
            Pace::Constant(rate) => self.number() as f64 / rate,
            Pace::Poisson(rate) => {
                self.due - (1.0 - self.random.random::<f64>()).ln() * self.clients as f64 / rate
            }
            Pace::Replayed => self.times.get(self.number() as usize).copied().unwrap_or(f64::INFINITY),
        }
    }

    pub fn advance(&mut self) {
        self.sent += 1;
        self.due = self.next_due();
    }

    pub fn due_before(&self, end: Duration) -> Option<Duration> {
        (self.due < end.as_secs_f64() && self.number() < self.requests)
            .then(|| Duration::from_secs_f64(self.due))
    }

    /// Without times, every client goes through all of the script, so that the mix stays the file's.
    pub fn line(&self, lines: usize) -> usize {
        let count = if self.pace == Pace::Replayed { self.number() } else { self.client + self.sent };
        (count % lines as u64) as usize
    }

    /// Gives the requests that were due before `end` and are not sent, as times with a count each.
    /// For Poisson arrivals it is the number to be expected.
    pub fn backlog(mut self, end: Duration) -> Vec<(Duration, u64)> {
        match (self.pace, self.due_before(end)) {
            (Pace::Closed, _) | (_, None) => Vec::new(),
            (Pace::Constant(rate) | Pace::Poisson(rate), Some(first)) => {
                let all_left = Duration::try_from_secs_f64(self.left() as f64 * self.clients as f64 / rate);
                let span = end.saturating_sub(first).min(all_left.unwrap_or(Duration::MAX));
                let count = (span.as_secs_f64() * rate / self.clients as f64 - 1e-4).ceil().max(1.0) as u64;
                let groups = count.min(BACKLOG_GROUPS);
                let group = |index: u64| {
                    let size = count / groups + u64::from(index < count % groups);
                    (first + span.mul_f64(index as f64 / groups as f64), size)
                };
                (0..groups).map(group).collect()
            }
            (Pace::Replayed, _) => Vec::from_iter(std::iter::from_fn(|| {
                let due = self.due_before(end)?;
                self.advance();
                Some((due, 1))
            })),
        }
    }
}

/// Latency counts from the due time, so a late timer would count as the server's. So this waits in ever finer ways.
pub async fn wait_until(due: Instant, spin: Duration) {
    let left = move |margin| due.saturating_duration_since(Instant::now()).saturating_sub(margin);
    if !left(COARSE_TIMER).is_zero() {
        tokio::time::sleep(left(COARSE_TIMER)).await;
    }
    let polled = spin.min(FINE_TIMER);
    if !left(polled).is_zero() {
        drop(tokio::task::spawn_blocking(move || std::thread::sleep(left(polled))).await);
    }
    while Instant::now() < due {
        tokio::task::yield_now().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn times(pace: Pace, clients: usize, seconds: u64) -> Vec<f64> {
        let mut times = Vec::new();
        for client in 0..clients {
            let mut schedule = Schedule::new(pace, &[], client, clients, 7);
            while let Some(due) = schedule.due_before(Duration::from_secs(seconds)) {
                times.push(due.as_secs_f64());
                schedule.advance();
            }
        }
        times.sort_by(f64::total_cmp);
        times
    }

    #[test]
    fn clients_share_a_constant_rate_without_bursts() {
        assert_eq!(times(Pace::Constant(4.0), 3, 2), [0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 1.75]);
    }

    #[test]
    fn poisson_gaps_are_exponential() {
        let gaps =
            Vec::from_iter(times(Pace::Poisson(1000.0), 3, 100).windows(2).map(|pair| pair[1] - pair[0]));
        assert!(gaps.len().abs_diff(100_000) < 1500, "{}", gaps.len());
        for means in [0.5, 1.0, 3.0_f64] {
            let longer = gaps.iter().filter(|&&gap| gap > means / 1000.0).count() as f64 / gaps.len() as f64;
            assert!((longer - (-means).exp()).abs() < 0.01, "{longer} for {means}");
        }
    }

    #[test]
    fn a_backlog_of_any_size_is_counted_in_little_memory() {
        let backlog = Schedule::new(Pace::Constant(1e9), &[], 0, 2, 0).backlog(Duration::from_secs(1000));
        assert_eq!(
            (backlog.len(), backlog.iter().map(|(_, count)| count).sum()),
            (1000, 500_000_000_000_u64)
        );
    }
}

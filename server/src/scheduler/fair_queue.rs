//! A queue for each user. The next turn goes to the one who has had the least time for their weight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use telegpu_worker::messages::LONG_RUN;
use tokio::sync::oneshot;

use crate::users::User;

/// How long the queue counts as shared after a turn went to another user than the one before.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// What a user may have saved up, so that neither a round trip's pause nor another's short run costs their place.
const CREDIT_SECONDS: f64 = LONG_RUN.as_secs_f64();
/// Commands that depend on each other ask for their turns one by one. So for this long after a turn, a user
/// who is behind is expected back, and the window is kept for them.
const EXPECTED_BACK: Duration = Duration::from_micros(100);

/// They share the device, so with more of them each would take longer than a worker is given to answer.
const LONG_TURNS_AT_ONCE: usize = 2;

/// How many turns may be out at once: `least`, and up to `most` while they add up to less than `time`,
/// or `shared_time` while users take turns. Up to `most`, a user who has none out need not wait for room.
#[derive(Clone, Copy)]
pub struct Window {
    pub least: usize,
    pub most: usize,
    pub time: Duration,
    pub shared_time: Duration,
}

pub struct FairQueue {
    window: Window,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    users: HashMap<User, UserQueue>,
    /// The `served` of the latest turn. A user who had nothing waiting starts from here.
    clock: f64,
    turns_out: usize,
    /// Long turns run beside other users' work, so they fill only their own user's window.
    short: Load,
    latest_user: Option<User>,
    latest_change: Option<Instant>,
}

#[derive(Default)]
struct UserQueue {
    /// Seconds, divided by the weight.
    served: f64,
    waiting: VecDeque<Waiter>,
    turns_out: usize,
    long: Load,
    latest_turn: Option<Instant>,
}

#[derive(Clone, Copy, Default)]
struct Load {
    turns: usize,
    time: Duration,
}

struct Waiter {
    cost: Duration,
    grant: oneshot::Sender<Turn>,
}

/// A place in the window, until this is dropped.
pub struct Turn {
    queue: Arc<FairQueue>,
    pub user: User,
    /// The estimate, which is charged at once, so that a user cannot run ahead of their bills.
    cost: Duration,
    /// What it turned out to cost. It is the estimate unless somebody learns better.
    pub bill: Duration,
}

impl FairQueue {
    pub fn new(window: Window) -> Arc<Self> {
        Arc::new(Self { window, state: Mutex::default() })
    }

    /// A caller that stops waiting costs its user nothing.
    pub async fn turn(self: &Arc<Self>, user: &User, cost: Duration) -> Turn {
        let (grant, turn) = oneshot::channel();
        {
            let mut state = self.state.lock();
            let earliest = state.clock - CREDIT_SECONDS;
            let queue = state.users.entry(user.clone()).or_default();
            if queue.waiting.is_empty() {
                queue.served = queue.served.max(earliest);
            }
            if queue.waiting.len() == queue.waiting.capacity() {
                queue.waiting.retain(|waiter| !waiter.grant.is_closed());
                queue.waiting.reserve(queue.waiting.len());
            }
            queue.waiting.push_back(Waiter { cost, grant });
        }
        self.grant_turns();
        turn.await.expect("a waiter is only dropped once it has stopped waiting")
    }

    /// For time that was taken without a turn.
    pub fn charge(&self, user: &User, time: Duration) {
        let mut state = self.state.lock();
        let earliest = state.clock - CREDIT_SECONDS;
        let queue = state.users.entry(user.clone()).or_default();
        queue.served = queue.served.max(earliest) + time.as_secs_f64() / user.weight();
    }

    /// Whoever has the lower one goes first.
    pub fn standing(&self, user: &User) -> f64 {
        let state = self.state.lock();
        state.users.get(user).map_or(f64::MIN, |queue| queue.served).max(state.clock - CREDIT_SECONDS)
    }

    pub fn waiting(&self) -> usize {
        let state = self.state.lock();
        state
            .users
            .values()
            .flat_map(|queue| &queue.waiting)
            .filter(|waiter| !waiter.grant.is_closed())
            .count()
    }

    pub fn is_shared(&self) -> bool {
        self.state.lock().is_shared()
    }

    fn grant_turns(self: &Arc<Self>) {
        loop {
            let Some((user, Waiter { cost, grant })) = self.state.lock().admit(self.window) else { return };
            if let Err(mut unwanted) = grant.send(Turn { queue: self.clone(), user, cost, bill: cost }) {
                unwanted.bill = Duration::ZERO;
            }
        }
    }
}

impl UserQueue {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.turns_out == 0
    }

    fn has_waiters(&mut self) -> bool {
        while self.waiting.front().is_some_and(|waiter| waiter.grant.is_closed()) {
            self.waiting.pop_front();
        }
        !self.waiting.is_empty()
    }
}

impl State {
    fn is_shared(&self) -> bool {
        self.latest_change.is_some_and(|change| change.elapsed() < SHARED_FOR)
    }

    fn admit(&mut self, window: Window) -> Option<(User, Waiter)> {
        if self.turns_out >= window.most {
            return None;
        }
        let time = if self.is_shared() { window.shared_time } else { window.time };
        let admits_long =
            self.users.values().map(|queue| queue.long.turns).sum::<usize>() < LONG_TURNS_AT_ONCE;
        let now = Instant::now();
        let is_expected = |queue: &&UserQueue| {
            queue.turns_out > 0
                && queue.long.turns == 0
                && queue.latest_turn.is_some_and(|latest| now - latest < EXPECTED_BACK)
        };
        let expected =
            self.users.values().filter(is_expected).map(|queue| queue.served).fold(f64::INFINITY, f64::min);
        let waiting = self.users.iter_mut().filter_map(|(user, queue)| {
            (queue.has_waiters() && (admits_long || queue.waiting[0].cost <= LONG_RUN))
                .then_some((user, queue))
        });
        let (user, queue) = waiting.min_by(|(_, one), (_, other)| one.served.total_cmp(&other.served))?;
        let is_full =
            self.short.turns + queue.long.turns >= window.least && self.short.time + queue.long.time >= time;
        if (is_full && queue.turns_out > 0) || expected < queue.served {
            return None;
        }
        let (user, waiter) = (user.clone(), queue.waiting.pop_front()?);
        (self.clock, queue.latest_turn) = (self.clock.max(queue.served), Some(now));
        queue.served += waiter.cost.as_secs_f64() / user.weight();
        let load = if waiter.cost > LONG_RUN { &mut queue.long } else { &mut self.short };
        *load = Load { turns: load.turns + 1, time: load.time + waiter.cost };
        (queue.turns_out, self.turns_out) = (queue.turns_out + 1, self.turns_out + 1);
        if self.latest_user.replace(user.clone()).is_some_and(|latest| latest != user) {
            self.latest_change = Some(now);
            self.users.retain(|_, queue| !queue.is_idle() || queue.served > self.clock - CREDIT_SECONDS);
        }
        Some((user, waiter))
    }

    fn settle(&mut self, turn: &Turn) {
        let Some(queue) = self.users.get_mut(&turn.user) else { return };
        queue.served += (turn.bill.as_secs_f64() - turn.cost.as_secs_f64()) / turn.user.weight();
        let load = if turn.cost > LONG_RUN { &mut queue.long } else { &mut self.short };
        *load = Load { turns: load.turns - 1, time: load.time - turn.cost };
        (queue.turns_out, self.turns_out) = (queue.turns_out - 1, self.turns_out - 1);
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.queue.state.lock().settle(self);
        self.queue.grant_turns();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    fn milliseconds(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn window(least: usize, most: usize, time: Duration) -> Arc<FairQueue> {
        FairQueue::new(Window { least, most, time, shared_time: time })
    }

    /// The milliseconds that each user has had once the device has worked for 1,200. A user is a weight,
    /// a count of requests, and their estimated and real milliseconds.
    async fn shares(users: [(f64, usize, u64, u64); 2]) -> [u64; 2] {
        let (queue, had) = (window(1, 1, Duration::ZERO), Mutex::new([0; 2]));
        let accounts = users.map(|(weight, ..)| User::for_test(weight));
        let first = queue.turn(&User::for_test(1.0), Duration::ZERO).await;
        let requests = (0..2).flat_map(|user| vec![user; users[user].1]).map(async |user| {
            let mut turn = queue.turn(&accounts[user], milliseconds(users[user].2)).await;
            turn.bill = milliseconds(users[user].3);
            let had = &mut *had.lock();
            had[user] += users[user].3 * u64::from(had[0] + had[1] < 1200);
        });
        tokio::join!(biased; tokio::task::unconstrained(join_all(requests)), async { drop(first) });
        had.into_inner()
    }

    #[tokio::test]
    async fn users_share_measured_time_by_weight_however_much_they_queue() {
        for (users, expected) in [
            ([(1.0, 5000, 20, 20), (1.0, 400, 3, 3)], [600, 600]),
            ([(3.0, 500, 10, 10), (1.0, 500, 10, 10)], [900, 300]),
            ([(1.0, 500, 1, 20), (1.0, 500, 20, 2)], [600, 600]),
        ] {
            let had = shares(users).await;
            assert!((0..2).all(|user| had[user].abs_diff(expected[user]) <= 20), "{users:?} had {had:?}");
        }
    }

    #[test]
    fn the_window_is_measured_in_time() {
        let granted = |cost| {
            let (queue, user) = (window(2, 8, milliseconds(4)), User::for_test(1.0));
            let turns: Vec<_> = (0..20).filter_map(|_| queue.turn(&user, cost).now_or_never()).collect();
            assert_eq!(queue.waiting(), 0, "those who gave up still count as waiting");
            turns.len()
        };
        assert_eq!([milliseconds(100), milliseconds(1), Duration::ZERO].map(granted), [2, 4, 8]);
    }

    #[test]
    fn only_two_long_turns_are_out_whoever_asks() {
        let queue = window(2, 8, milliseconds(4));
        let turns = Vec::from_iter(
            (0..5).filter_map(|_| queue.turn(&User::for_test(1.0), milliseconds(1000)).now_or_never()),
        );
        assert_eq!(turns.len(), 2);
    }

    #[test]
    fn a_user_with_a_turn_out_saves_up_no_credit() {
        let (queue, [saver, other]) = (window(8, 8, Duration::ZERO), [1.0; 2].map(User::for_test));
        let _out = queue.turn(&saver, Duration::ZERO).now_or_never();
        std::thread::sleep(EXPECTED_BACK);
        (0..100).for_each(|_| drop(queue.turn(&other, milliseconds(10)).now_or_never()));
        let _next = queue.turn(&saver, Duration::ZERO).now_or_never();
        assert!(queue.state.lock().users[&saver].served > 0.96);
    }

    #[test]
    fn a_full_window_keeps_no_other_user_out() {
        for (cost, expected) in [(milliseconds(10), 1), (milliseconds(60_000), 4)] {
            let (queue, [hog, other]) = (window(2, 8, milliseconds(4)), [1.0; 2].map(User::for_test));
            let take =
                |user, cost| Vec::from_iter((0..20).filter_map(|_| queue.turn(user, cost).now_or_never()));
            let _held = take(&hog, cost);
            std::thread::sleep(EXPECTED_BACK);
            assert_eq!(take(&other, milliseconds(1)).len(), expected);
        }
    }
}

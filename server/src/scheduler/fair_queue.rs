//! A queue for each user. The next turn goes to the one who has had the least time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::middleware::User;

/// How many turns may be out at once: `least` always, and up to `most` while they add up to less than `time`.
#[derive(Clone, Copy)]
pub struct Window {
    pub least: usize,
    pub most: usize,
    pub time: Duration,
}

pub struct FairQueue {
    window: Window,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    users: HashMap<User, UserQueue>,
    /// The `served` of the latest turn. A user who was idle starts from here, with no credit saved up.
    clock: Duration,
    turns_out: usize,
    time_out: Duration,
}

#[derive(Default)]
struct UserQueue {
    served: Duration,
    waiting: VecDeque<Waiter>,
}

struct Waiter {
    cost: Duration,
    grant: oneshot::Sender<Turn>,
}

/// A place in the window, until this is dropped.
pub struct Turn {
    queue: Arc<FairQueue>,
    cost: Duration,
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
            let clock = state.clock;
            let queue = state.users.entry(user.clone()).or_default();
            queue.served = queue.served.max(clock);
            queue.waiting.push_back(Waiter { cost, grant });
        }
        self.grant_turns();
        turn.await.expect("a waiter is only dropped once it has stopped waiting")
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

    fn grant_turns(self: &Arc<Self>) {
        loop {
            let Some(Waiter { cost, grant }) = self.state.lock().admit(self.window) else { return };
            drop(grant.send(Turn { queue: self.clone(), cost }));
        }
    }
}

impl State {
    fn admit(&mut self, window: Window) -> Option<Waiter> {
        if self.turns_out >= window.least && (self.turns_out >= window.most || self.time_out >= window.time) {
            return None;
        }
        loop {
            let queue = self
                .users
                .values_mut()
                .filter(|queue| !queue.waiting.is_empty())
                .min_by_key(|queue| queue.served)?;
            if let Some(waiter) = queue.waiting.pop_front().filter(|waiter| !waiter.grant.is_closed()) {
                self.clock = queue.served;
                queue.served += waiter.cost;
                self.turns_out += 1;
                self.time_out += waiter.cost;
                return Some(waiter);
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        {
            let mut state = self.queue.state.lock();
            state.turns_out -= 1;
            state.time_out -= self.cost;
        }
        self.queue.grant_turns();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    const ONE_AT_A_TIME: Window = Window { least: 1, most: 1, time: Duration::ZERO };

    fn milliseconds(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[tokio::test]
    async fn users_share_time_not_turns() {
        let (queue, order) = (FairQueue::new(ONE_AT_A_TIME), Mutex::new(String::new()));
        let first = queue.turn(&User::named("earlier"), milliseconds(1)).await;
        let requests = [("L", 100); 3].into_iter().chain([("s", 30); 8]).map(async |(name, cost)| {
            let _turn = queue.turn(&User::named(name), milliseconds(cost)).await;
            order.lock().push_str(name);
        });
        tokio::join!(biased; join_all(requests), async { drop(first) });
        let order = order.into_inner();
        assert!(["LssssLsssLs", "sLsssLsssLs"].contains(&order.as_str()), "{order}");
    }

    #[test]
    fn the_window_is_measured_in_time() {
        let granted = |cost| {
            let queue = FairQueue::new(Window { least: 2, most: 8, time: milliseconds(4) });
            let turns: Vec<_> =
                (0..20).filter_map(|_| queue.turn(&User::named("a"), cost).now_or_never()).collect();
            assert_eq!(queue.waiting(), 0, "those who gave up still count as waiting");
            turns.len()
        };
        assert_eq!([milliseconds(100), milliseconds(1), Duration::ZERO].map(granted), [2, 4, 8]);
    }
}

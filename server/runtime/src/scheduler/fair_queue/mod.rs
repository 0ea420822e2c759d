//! Weighted fair queueing of device time. The next turn goes to the user who has had the least time for their weight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use telegpu_ipc::messages::{LONG_RUN, Outcome};
use telegpu_shm::Payer;
use tokio::sync::oneshot;

use crate::supervisor::Held;
use crate::users::{Account, User};

/// How long the queue counts as shared after two successive turns went to different users.
const SHARED_FOR: Duration = Duration::from_secs(1);
/// The most device time that an idle user can save up. It is enough that neither a round trip nor another
/// user's short run costs them their place.
const CREDIT_SECONDS: f64 = LONG_RUN.as_secs_f64();
/// A user who has nothing in flight, and asks for no more than this, need not wait while another spends saved-up time.
const BRIEF_TURN: Duration = Duration::from_micros(250);
/// Dependent commands ask for their turns one by one. So for this long after a turn, a user who has had less
/// time is expected to ask again, and the others wait.
const EXPECTED_BACK: Duration = Duration::from_micros(100);

/// Long runs share the device, so with more than this many each could outlast the worker's time limit.
const LONG_TURNS_AT_ONCE: usize = 2;

/// Limits the turns that are in flight. `least` turns are always allowed, and up to `most` while their costs
/// add up to less than `time`, or less than `shared_time` while several users are active. A user with no turn
/// in flight is held only to `most`.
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
    users: HashMap<Payer, UserQueue>,
    /// The queue's virtual time, which is the highest `served` at which a turn has started. A user who was
    /// idle resumes near it.
    clock: f64,
    turns_out: usize,
    /// How many waiters the queues hold, those who have given up included.
    waiters: usize,
    /// The short turns in flight, of all users. Long turns run beside other users' work, so they count only
    /// in their own user's queue.
    short: Load,
    latest_user: Option<Payer>,
    latest_change: Option<Instant>,
}

#[derive(Default)]
struct UserQueue {
    /// The seconds of device time that the user has had, divided by their weight.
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
    account: Arc<Account>,
    cost: Duration,
    grant: oneshot::Sender<Turn>,
}

/// Permission to send one request to the worker. It counts against the window until it is dropped.
pub struct Turn {
    queue: Arc<FairQueue>,
    account: Arc<Account>,
    /// The estimated time, which is charged when the turn starts, so that a user cannot run far ahead of their bills.
    cost: Duration,
    /// The time that the turn is finally billed for. It is the estimate until the worker reports a measurement.
    bill: Duration,
    /// Each user's fraction of the bill, if the turn runs a batch. The fractions add up to 1.
    shares: Vec<(User, f64)>,
}

impl FairQueue {
    pub fn new(window: Window) -> Arc<Self> {
        Arc::new(Self { window, state: Mutex::default() })
    }

    /// Waits for the user's turn to send work of this estimated cost. A caller that stops waiting is charged nothing.
    pub async fn turn(self: &Arc<Self>, user: &User, cost: Duration) -> Turn {
        if let Some(turn) = self.try_turn(user, cost) {
            return turn;
        }
        let (grant, turn) = oneshot::channel();
        {
            let mut state = self.state.lock();
            let waiting = &mut state.queue_of(user).waiting;
            let before = waiting.len();
            if waiting.len() == waiting.capacity() {
                waiting.retain(|waiter| !waiter.grant.is_closed());
                waiting.reserve(waiting.len());
            }
            waiting.push_back(Waiter { account: user.account().clone(), cost, grant });
            let after = waiting.len();
            state.waiters = state.waiters + after - before;
        }
        self.grant_turns();
        turn.await.expect("a waiter is only dropped once it has stopped waiting")
    }

    /// Returns a turn if nobody is waiting and the window has room for it now.
    pub fn try_turn(self: &Arc<Self>, user: &User, cost: Duration) -> Option<Turn> {
        let mut state = self.state.lock();
        if state.waiters > 0 {
            return None;
        }
        state.queue_of(user);
        let now = Instant::now();
        let may_start = (cost <= LONG_RUN || state.admits_long_turn())
            && state.has_room_for(user.payer(), cost, self.window, now);
        may_start.then(|| {
            state.start(user, cost, now);
            self.new_turn(user.account().clone(), cost)
        })
    }

    fn new_turn(self: &Arc<Self>, account: Arc<Account>, cost: Duration) -> Turn {
        Turn { queue: self.clone(), account, cost, bill: cost, shares: Vec::new() }
    }

    /// Bills the user for time that was taken without a turn.
    pub fn charge(&self, user: &User, time: Duration) {
        let mut state = self.state.lock();
        let earliest = state.clock - CREDIT_SECONDS;
        let queue = state.users.entry(user.payer()).or_default();
        queue.served = queue.served.max(earliest) + time.as_secs_f64() / user.weight();
    }

    /// Returns the user's virtual time. The user with the lowest goes first.
    pub fn standing(&self, user: &User) -> f64 {
        let state = self.state.lock();
        state
            .users
            .get(&user.payer())
            .map_or(f64::MIN, |queue| queue.served)
            .max(state.clock - CREDIT_SECONDS)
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
        self.state.lock().is_shared(Instant::now())
    }

    fn grant_turns(self: &Arc<Self>) {
        loop {
            let Some(Waiter { account, cost, grant }) = self.state.lock().next_waiter(self.window) else {
                return;
            };
            if let Err(unwanted) = grant.send(self.new_turn(account, cost)) {
                unwanted.give_back();
            }
        }
    }
}

impl UserQueue {
    fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.turns_out == 0
    }

    /// Returns the place of a turn of this cost among other users' turns. The lowest goes first.
    fn rank(&self, cost: Duration) -> f64 {
        let is_brief = self.turns_out == 0 && cost <= BRIEF_TURN;
        if is_brief { self.served - CREDIT_SECONDS } else { self.served }
    }
}

impl State {
    fn is_shared(&self, now: Instant) -> bool {
        self.latest_change.is_some_and(|change| now.saturating_duration_since(change) < SHARED_FOR)
    }

    /// Returns the user's queue. If they had nothing waiting, their saved-up time is first capped at `CREDIT_SECONDS`.
    fn queue_of(&mut self, user: &User) -> &mut UserQueue {
        let queue = self.users.entry(user.payer()).or_default();
        if queue.waiting.is_empty() {
            queue.served = queue.served.max(self.clock - CREDIT_SECONDS);
        }
        queue
    }

    /// Starts a turn for the waiting user who has had the least time, if the window has room for it.
    fn next_waiter(&mut self, window: Window) -> Option<Waiter> {
        if self.waiters == 0 {
            return None;
        }
        for queue in self.users.values_mut() {
            while queue.waiting.front().is_some_and(|waiter| waiter.grant.is_closed()) {
                queue.waiting.pop_front();
                self.waiters -= 1;
            }
        }
        let admits_long = self.admits_long_turn();
        let candidates = self.users.iter().filter_map(|(&payer, queue)| {
            let cost = queue.waiting.front()?.cost;
            (admits_long || cost <= LONG_RUN).then(|| (queue.rank(cost), payer, cost))
        });
        let (_, payer, cost) = candidates.min_by(|(one, ..), (other, ..)| one.total_cmp(other))?;
        let now = Instant::now();
        if !self.has_room_for(payer, cost, window, now) {
            return None;
        }
        let waiter = self.users.get_mut(&payer)?.waiting.pop_front()?;
        self.waiters -= 1;
        self.start(&waiter.account, waiter.cost, now);
        Some(waiter)
    }

    fn admits_long_turn(&self) -> bool {
        self.users.values().map(|queue| queue.long.turns).sum::<usize>() < LONG_TURNS_AT_ONCE
    }

    fn has_room_for(&self, payer: Payer, cost: Duration, window: Window, now: Instant) -> bool {
        let queue = &self.users[&payer];
        let time = if self.is_shared(now) { window.shared_time } else { window.time };
        let is_full =
            self.short.turns + queue.long.turns >= window.least && self.short.time + queue.long.time >= time;
        let is_expected_first = |other: &UserQueue| {
            other.served < queue.rank(cost)
                && other.turns_out > 0
                && other.long.turns == 0
                && other
                    .latest_turn
                    .is_some_and(|latest| now.saturating_duration_since(latest) < EXPECTED_BACK)
        };
        self.turns_out < window.most
            && !(is_full && queue.turns_out > 0)
            && !self.users.values().any(is_expected_first)
    }

    fn start(&mut self, account: &Account, cost: Duration, now: Instant) {
        let payer = account.payer();
        let queue = self.users.entry(payer).or_default();
        self.clock = self.clock.max(queue.served);
        queue.latest_turn = Some(now);
        queue.served += cost.as_secs_f64() / account.weight();
        let load = if cost > LONG_RUN { &mut queue.long } else { &mut self.short };
        *load = Load { turns: load.turns + 1, time: load.time + cost };
        queue.turns_out += 1;
        self.turns_out += 1;
        let previous_user = self.latest_user.replace(payer);
        if previous_user.is_some_and(|latest| latest != payer) {
            self.latest_change = Some(now);
            self.users.retain(|_, queue| !queue.is_idle() || queue.served > self.clock - CREDIT_SECONDS);
        }
    }

    fn settle(&mut self, turn: &Turn) {
        let Some(queue) = self.users.get_mut(&turn.account.payer()) else { return };
        queue.served += (turn.bill.as_secs_f64() - turn.cost.as_secs_f64()) / turn.account.weight();
        let load = if turn.cost > LONG_RUN { &mut queue.long } else { &mut self.short };
        *load = Load { turns: load.turns - 1, time: load.time - turn.cost };
        queue.turns_out -= 1;
        self.turns_out -= 1;
    }
}

impl Turn {
    /// Splits the turn's bill among the users of a batch, if it runs one. They are charged nothing unless the run succeeds.
    pub(super) fn shared_by(mut self, shares: &[(User, f64)]) -> Self {
        if !shares.is_empty() {
            self.bill = Duration::ZERO;
            self.shares = shares.to_vec();
        }
        self
    }

    /// Ends the turn unused, at no cost to its user.
    pub fn give_back(mut self) {
        self.bill = Duration::ZERO;
    }
}

impl Held for Turn {
    fn settle(&mut self, outcome: &Outcome) {
        if self.shares.is_empty() {
            self.bill = outcome.bill;
            self.account.add_device_time(outcome.bill);
        }
        for (user, share) in &self.shares {
            let bill = outcome.bill.mul_f64(*share);
            user.add_device_time(bill);
            if Arc::ptr_eq(user.account(), &self.account) {
                self.bill = bill;
            } else {
                self.queue.charge(user, bill);
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut state = self.queue.state.lock();
        state.settle(self);
        if state.waiters > 0 {
            drop(state);
            self.queue.grant_turns();
        }
    }
}

#[cfg(test)]
mod tests;

//! Counts a port's connections, and chooses which one to close when there are too many.
//!
//! A connection is anonymous until a call on it shows a valid token, and from then on it counts for that user.
//! Anonymous connections give way to new ones, so nobody can fill the table without a token.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use telegpu_graph::{Reason, Result};
use telegpu_runtime::logging;
use telegpu_runtime::users::User;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

/// No connection gives way before this age, so that a flood cannot push one out before its first call is read.
const GRACE: Duration = Duration::from_millis(100);
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub struct ConnectionLimits {
    pub total: usize,
    pub anonymous: usize,
    pub per_user: usize,
    pub first_request: Duration,
}

pub struct ConnectionTable {
    limits: ConnectionLimits,
    state: Mutex<State>,
    freed: Notify,
}

/// The address that a connection comes from, or `None` for the same-host socket.
type Peer = Option<IpAddr>;

/// Connections keyed by their serial numbers, so that the oldest comes first.
type Slots = BTreeMap<u64, Arc<Slot>>;

#[derive(Default)]
struct State {
    /// How many connections are open, including those that were told to close but still have their sockets.
    open: usize,
    next_number: u64,
    anonymous: HashMap<Peer, Slots>,
    by_user: HashMap<User, Slots>,
}

/// One connection's entry in the table, which its requests carry.
pub struct Slot {
    table: Arc<ConnectionTable>,
    number: u64,
    peer: Peer,
    opened: Instant,
    has_request: AtomicBool,
    has_user: AtomicBool,
    is_closed: AtomicBool,
    waker: AtomicWaker,
}

/// Keeps a slot in the table. Whoever holds it must close the socket once [`Slot::poll_closed`] is ready.
pub struct Permit {
    pub slot: Arc<Slot>,
    _first_request_timer: AbortOnDropHandle<()>,
}

enum Admission {
    Admitted(Arc<Slot>),
    /// There will be room once an anonymous connection has closed.
    Wait,
    Full,
}

impl ConnectionTable {
    pub fn new(limits: ConnectionLimits) -> Arc<Self> {
        Arc::new(Self { limits, state: Mutex::default(), freed: Notify::new() })
    }

    /// Waits for room for a new connection. Returns `None` if users' connections fill the table.
    pub async fn admit(self: &Arc<Self>, address: Option<IpAddr>) -> Option<Permit> {
        loop {
            let freed = self.freed.notified();
            match self.try_admit(address.map(network_of)) {
                Admission::Admitted(slot) => return Some(Permit::new(slot)),
                Admission::Wait => drop(tokio::time::timeout(GRACE, freed).await),
                Admission::Full => return None,
            }
        }
    }

    fn try_admit(self: &Arc<Self>, peer: Peer) -> Admission {
        let mut state = self.state.lock();
        let has_room =
            |state: &State| state.open < self.limits.total && state.anonymous_count() < self.limits.anonymous;
        if !has_room(&state) {
            state.release_revoked();
            if state.by_user.values().map(Slots::len).sum::<usize>() >= self.limits.total {
                return Admission::Full;
            }
            state.evict_one();
            if !has_room(&state) {
                return Admission::Wait;
            }
        }
        let slot = Arc::new(Slot {
            table: self.clone(),
            number: state.next_number,
            peer,
            opened: Instant::now(),
            has_request: false.into(),
            has_user: false.into(),
            is_closed: false.into(),
            waker: AtomicWaker::new(),
        });
        state.next_number += 1;
        state.open += 1;
        state.add_anonymous(slot.clone());
        Admission::Admitted(slot)
    }
}

impl State {
    fn anonymous_count(&self) -> usize {
        self.anonymous.values().map(Slots::len).sum()
    }

    fn add_anonymous(&mut self, slot: Arc<Slot>) {
        slot.has_user.store(false, Relaxed);
        self.anonymous.entry(slot.peer).or_default().insert(slot.number, slot);
    }

    fn remove_anonymous(&mut self, slot: &Slot) {
        let Some(slots) = self.anonymous.get_mut(&slot.peer) else { return };
        slots.remove(&slot.number);
        if slots.is_empty() {
            self.anonymous.remove(&slot.peer);
        }
    }

    /// Makes the connections of revoked tokens anonymous again. They are not closed outright, since a proxy's
    /// may carry other users' calls.
    fn release_revoked(&mut self) {
        let revoked = Vec::from_iter(self.by_user.extract_if(|user, _| user.revoked.is_cancelled()));
        for slot in revoked.into_iter().flat_map(|(_, slots)| slots.into_values()) {
            self.add_anonymous(slot);
        }
    }

    /// Closes the oldest anonymous connection of the peer that has the most.
    fn evict_one(&mut self) {
        let oldest_of_each =
            self.anonymous.values().filter_map(|slots| Some((slots.len(), slots.values().next()?)));
        let chosen = oldest_of_each.max_by_key(|(count, slot)| (*count, std::cmp::Reverse(slot.number)));
        let Some(slot) = chosen.map(|(_, slot)| slot.clone()).filter(|slot| slot.opened.elapsed() >= GRACE)
        else {
            return;
        };
        if logging::has_room() {
            let peer = slot.peer.map(tracing::field::display);
            tracing::info!(peer, "closing a connection that has shown no token, to make room for a new one");
        }
        self.close(&slot);
    }

    fn close(&mut self, slot: &Slot) {
        if slot.has_user.load(Relaxed) {
            self.by_user.retain(|_, slots| {
                slots.remove(&slot.number);
                !slots.is_empty()
            });
        } else {
            self.remove_anonymous(slot);
        }
        slot.is_closed.store(true, SeqCst);
        slot.waker.wake();
    }
}

impl Slot {
    /// Lifts the time limit on the first request.
    pub fn note_request(&self) {
        self.has_request.store(true, Relaxed);
    }

    /// Counts the connection for `user`, unless it counts for somebody already, as a proxy's may.
    pub fn claim(self: &Arc<Self>, user: &User) -> Result<()> {
        if self.has_user.load(Relaxed) {
            return Ok(());
        }
        let refusal = |problem: String| Err(Reason::QueueFull.error(problem).with_retry_after(RETRY_AFTER));
        let mut state = self.table.state.lock();
        if self.has_user.load(Relaxed) {
            return Ok(());
        }
        if self.is_closed.load(SeqCst) {
            return refusal("the connection was closed before its first call was read; try again".to_owned());
        }
        state.release_revoked();
        let limit = self.table.limits.per_user;
        if state.by_user.get(user).is_some_and(|slots| slots.len() >= limit) {
            return refusal(format!(
                "you have {limit} connections open, which is the limit (--max-user-connections); close some, or share one"
            ));
        }
        state.remove_anonymous(self);
        state.by_user.entry(user.clone()).or_default().insert(self.number, self.clone());
        self.has_user.store(true, Relaxed);
        Ok(())
    }

    /// Counts a file that this connection holds open besides its socket, as one more connection of `user`.
    pub async fn permit_for_file(&self, user: &User) -> Result<Permit> {
        let permit = self.table.admit(self.peer).await.ok_or_else(|| {
            let problem = "the server has too many connections (--max-connections, ulimit -n); try again";
            Reason::QueueFull.error(problem).with_retry_after(RETRY_AFTER)
        })?;
        permit.slot.note_request();
        permit.slot.claim(user)?;
        Ok(permit)
    }

    /// Becomes ready once the table has closed this connection. Only the task that polled last is woken.
    pub fn poll_closed(&self, context: &Context) -> Poll<()> {
        self.waker.register(context.waker());
        if self.is_closed.load(SeqCst) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Permit {
    fn new(slot: Arc<Slot>) -> Self {
        let timed = slot.clone();
        let timer = tokio::spawn(async move {
            tokio::time::sleep(timed.table.limits.first_request).await;
            if !timed.has_request.load(Relaxed) {
                timed.table.state.lock().close(&timed);
            }
        });
        Self { slot, _first_request_timer: AbortOnDropHandle::new(timer) }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.slot.table.state.lock();
        state.close(&self.slot);
        state.open -= 1;
        self.slot.table.freed.notify_waiters();
    }
}

/// Reduces an IPv6 address to its /64 network, since one machine can choose any address in that.
fn network_of(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

//! Queues a model's requests, and forms batches of them for its replicas.
//!
//! A request is never delayed to fill a batch. A batch is whatever has piled up while all instances were busy.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use parking_lot::Mutex;
use telegpu_graph::{HostTensor, Result};
use telegpu_proto::inference::Inference;
use telegpu_runtime::leases::Charge;
use telegpu_runtime::users::User;
use tokio::sync::{Notify, oneshot};

use super::layout::{Extent, Layout};
use super::replica::Replica;

/// With this many calls waiting, more are likely to come before the next batch starts.
const CALLS_UNDER_LOAD: usize = 12;
const FULL_ENOUGH: f64 = 0.95;

/// A request that has passed its checks.
pub struct Call {
    pub user: User,
    /// The request's inputs, in the model's order.
    pub inputs: Vec<HostTensor>,
    /// The outputs that the caller asked for, as positions among the model's outputs.
    pub outputs: Vec<usize>,
    pub extent: Extent,
    /// The size of the request's outputs, without padding.
    pub reply_bytes: u64,
    /// The extents of the request's free axes, which must match within a batch. It is `None` if the request runs alone.
    pub batch_key: Option<Vec<u64>>,
    pub arrived: Instant,
    /// Among one user's calls, those with a lower number go first. It changes nothing for other users.
    pub priority: u64,
    /// The estimated time of the failed runs that the request was part of. Its user is billed for that if it
    /// fails in the end.
    pub wasted: Duration,
    /// The request's charge in its user's backlog, which is what bounds the queue.
    pub charge: Arc<Charge>,
    pub reply: oneshot::Sender<Reply>,
}

pub type Reply = (Result<Inference>, Arc<Charge>);

pub struct Queue {
    state: Mutex<State>,
    instances: usize,
    layout: Layout,
    new_user: Notify,
}

struct State {
    /// Each user's waiting calls. A user with none has no entry.
    users: HashMap<User, VecDeque<Call>>,
    slots: Vec<ReplicaSlot>,
    /// How many driver tasks are running. Each runs batches until none is left.
    drivers: usize,
}

struct ReplicaSlot {
    replica: Arc<Replica>,
    running: usize,
}

pub enum Next {
    /// A batch to run, with the number of its replica's slot. The turn on the device is taken for the first
    /// call's user.
    Batch(usize, Arc<Replica>, Vec<Call>),
    /// The driver must end. Any calls given here have no device left to run on, and must be failed.
    End(Vec<Call>),
}

impl Call {
    pub fn is_awaited(&self) -> bool {
        !self.reply.is_closed()
    }

    pub fn answer(self, outcome: Result<Inference>) {
        drop(self.reply.send((outcome, self.charge)));
    }

    /// Returns whether this call may join the batch that `first` leads. Different users share a batch only if
    /// all free axes are 1, since any other shape's plan belongs to one user.
    fn may_follow(&self, first: &Call) -> bool {
        self.batch_key.as_ref().is_some_and(|free| {
            self.batch_key == first.batch_key
                && (self.user == first.user || free.iter().all(|&extent| extent == 1))
        })
    }
}

impl Queue {
    pub fn new(replicas: Vec<Arc<Replica>>, instances: usize, layout: Layout) -> Self {
        let slots = replicas.into_iter().map(|replica| ReplicaSlot { replica, running: 0 }).collect();
        let state = Mutex::new(State { users: HashMap::default(), slots, drivers: 0 });
        Self { state, instances, layout, new_user: Notify::new() }
    }

    /// Returns the replicas whose workers are alive.
    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        let state = self.state.lock();
        state.slots.iter().filter(|slot| slot.replica.is_alive()).map(|slot| slot.replica.clone()).collect()
    }

    /// Replaces a replica, and returns the old one so that it is dropped outside the lock.
    pub fn replace(&self, slot: usize, replica: Arc<Replica>) -> Arc<Replica> {
        std::mem::replace(&mut self.state.lock().slots[slot].replica, replica)
    }

    /// Returns how many batches may run at once.
    pub fn capacity(&self) -> usize {
        self.instances * self.state.lock().slots.len()
    }

    pub fn len(&self) -> usize {
        self.state.lock().users.values().map(VecDeque::len).sum()
    }

    /// Queues a call, and returns `true` if the caller must start a driver.
    pub fn push(&self, call: Call) -> bool {
        let mut state = self.state.lock();
        let calls = state.users.entry(call.user.clone()).or_default();
        let last_ahead = calls.iter().rposition(|waiting| waiting.priority <= call.priority);
        calls.insert(last_ahead.map_or(0, |position| position + 1), call);
        if calls.len() == 1 {
            self.new_user.notify_waiters();
        }
        let needs_driver = state.drivers < self.instances * state.slots.len();
        state.drivers += usize::from(needs_driver);
        needs_driver
    }

    pub fn put_back(&self, batch: Vec<Call>) {
        let mut state = self.state.lock();
        for call in batch.into_iter().rev() {
            state.users.entry(call.user.clone()).or_default().push_front(call);
        }
    }

    /// Drops the user's calls that nobody waits for.
    pub fn sweep(&self, user: &User) {
        let mut state = self.state.lock();
        if let Some(calls) = state.users.get_mut(user) {
            calls.retain(Call::is_awaited);
        }
        state.users.retain(|_, calls| !calls.is_empty());
    }

    /// Tells a driver what to do next. `finished` is the slot in which it has just run a batch, if any.
    pub fn next(&self, finished: Option<usize>) -> Next {
        let state = &mut *self.state.lock();
        let State { users, slots, .. } = state;
        if let Some(slot) = finished {
            slots[slot].running -= 1;
        }
        let alive = slots.iter_mut().enumerate().filter(|(_, slot)| slot.replica.is_alive());
        let stranded = match alive.min_by_key(|(_, slot)| slot.running) {
            Some((number, slot)) if slot.running < self.instances && !users.is_empty() => {
                slot.running += 1;
                let replica = slot.replica.clone();
                let batch = self.gather(state, &replica);
                return Next::Batch(number, replica, batch);
            }
            Some(_) => Vec::new(),
            None => users.drain().flat_map(|(_, calls)| calls).collect(),
        };
        state.drivers -= 1;
        Next::End(stranded)
    }

    /// Takes the next batch from the queue, visiting the users in the order in which the scheduler would give
    /// them turns.
    fn gather(&self, state: &mut State, replica: &Replica) -> Vec<Call> {
        let room = self.room_to_fill(state, replica);
        let State { users, .. } = state;
        let has_room = |joined: Extent| {
            self.layout.is_batchable(joined)
                && room.is_none_or(|room| joined.rows <= room.rows && joined.length <= room.length)
        };
        let mut queues =
            Vec::from_iter(users.iter_mut().map(|(user, calls)| (replica.scheduler.standing(user), calls)));
        queues.sort_by(|(one, first), (other, second)| {
            one.total_cmp(other).then(first[0].arrived.cmp(&second[0].arrived))
        });
        let mut batch = Vec::<Call>::new();
        let mut filled = Extent { rows: 0, length: 0 };
        let max_rows = self.layout.max_batch_size().unwrap_or(1);
        for (_, calls) in queues {
            let mut position = 0;
            while let Some(call) = calls.get(position)
                && batch.first().is_none_or(|first| first.batch_key.is_some() && filled.rows < max_rows)
            {
                let joined = self.layout.joined(filled, call.extent);
                if batch.first().is_none_or(|first| call.may_follow(first) && has_room(joined)) {
                    filled = joined;
                    batch.extend(calls.remove(position));
                } else {
                    position += 1;
                }
            }
        }
        users.retain(|_, calls| !calls.is_empty());
        batch
    }

    /// Under load, a costly batch stops at a bucket that it can fill. The calls that are left over start the next one.
    fn room_to_fill(&self, State { users, .. }: &State, replica: &Replica) -> Option<Extent> {
        if users.values().map(VecDeque::len).sum::<usize>() < CALLS_UNDER_LOAD {
            return None;
        }
        let mut calls = users.values().flatten().filter(|call| call.batch_key.is_some());
        let waiting = calls.try_fold(Extent { rows: 0, length: 0 }, |all, call| {
            Some(self.layout.joined(all, call.extent)).filter(|&all| self.layout.is_batchable(all))
        })?;
        let bucket = self.layout.round_up(waiting);
        let used = self.layout.size(if self.layout.is_packed {
            waiting
        } else {
            Extent { rows: waiting.rows, ..bucket }
        });
        let whole = self.layout.size(bucket);
        let is_wasteful = whole >= replica.least_costly_size && (used as f64) < FULL_ENOUGH * whole as f64;
        self.layout.round_down(waiting).filter(|_| is_wasteful)
    }

    /// Returns once somebody is waiting who should get a turn before `user`.
    pub async fn overtaken(&self, replica: &Replica, user: &User) {
        let standing = |user: &User| replica.scheduler.standing(user);
        loop {
            let new_user = self.new_user.notified();
            if self.state.lock().users.keys().any(|other| other != user && standing(other) < standing(user)) {
                return;
            }
            new_user.await;
        }
    }
}

//! Keeps each user's leases, awake and dormant, and finds them by their ids, tickets and numbers.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::v1::LeaseUsage;

use super::dormant::Dormant;
use super::lapsed::watch_limits_of;
use super::snapshot::Snapshot;
use super::{Background, Backlog, Lease};
use crate::kernels::{Compiler, KernelCompiler};
use crate::parking::Parking;
use crate::settings::Limits;
use crate::state::key_of;
use crate::supervisor::{Supervisor, Worker};
use crate::users::{Lapsed, Share, User};

const REMEMBERED_ENDINGS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Leases {
    pub compiler: Arc<Compiler>,
    pub parking: Arc<Parking>,
    pub(super) supervisor: Arc<Supervisor>,
    pub(super) limits: Limits,
    users: Mutex<HashMap<User, UserLeases>>,
    /// The leases that are awake, by their tickets for the same-host socket.
    tickets: Mutex<HashMap<String, Arc<Lease>>>,
    /// Why the leases whose files the start could not use are lost, by the keys of those files.
    pub(super) lost: Mutex<HashMap<String, Error>>,
    pub(super) last_number: AtomicU64,
    /// Once this is set, no dormant lease wakes.
    pub(super) is_stopping: AtomicBool,
    pub(super) lost_at_stop: AtomicU64,
}

#[derive(Clone)]
pub(super) enum Entry {
    Awake(Arc<Lease>),
    Dormant(Arc<Dormant>),
}

struct UserLeases {
    /// The user's open leases, by their ids.
    open: HashMap<String, Entry>,
    /// Why recent leases ended, for a caller who comes back to one.
    ended: LruCache<String, Error>,
    calls_without_lease: Arc<Backlog>,
    background: Background,
}

impl Entry {
    fn usage(&self) -> Option<LeaseUsage> {
        match self {
            Entry::Awake(lease) => lease.ending().is_none().then(|| lease.usage()),
            Entry::Dormant(dormant) => dormant.ending().is_none().then(|| dormant.usage()),
        }
    }

    pub fn user_and_number(&self) -> (&User, u64) {
        match self {
            Entry::Awake(lease) => (&lease.user, lease.terms.number),
            Entry::Dormant(dormant) => (&dormant.user, dormant.terms.number),
        }
    }

    pub fn id(&self) -> &str {
        match self {
            Entry::Awake(lease) => &lease.terms.id,
            Entry::Dormant(dormant) => &dormant.terms.id,
        }
    }
}

impl Leases {
    pub fn new(
        limits: Limits,
        compiler: Box<dyn KernelCompiler>,
        supervisor: Arc<Supervisor>,
        parking: Arc<Parking>,
    ) -> Arc<Self> {
        Arc::new(Self {
            compiler: Compiler::new(compiler),
            parking,
            supervisor,
            limits,
            users: Mutex::default(),
            tickets: Mutex::default(),
            lost: Mutex::default(),
            last_number: 0.into(),
            is_stopping: false.into(),
            lost_at_stop: 0.into(),
        })
    }

    /// Lists a lease, and keeps it until it ends or goes dormant. Its private worker lives as long.
    pub(super) fn register(self: &Arc<Self>, lease: &Arc<Lease>, private: Option<Worker>) {
        let listing = lease.room.list(&lease.residence);
        let entry = Entry::Awake(lease.clone());
        self.with_user_leases(&lease.user, |leases| leases.open.insert(lease.terms.id.clone(), entry));
        self.tickets.lock().insert(lease.ticket.clone(), lease.clone());
        let leases = self.clone();
        let lease = lease.clone();
        tokio::spawn(async move {
            lease.live(leases.grace()).await;
            drop(private);
            leases.tickets.lock().remove(&lease.ticket);
            leases.retire(&lease);
            // Its cancelled commands hold tensors for a moment more, and a request must know that those are worth waiting for.
            lease.drained().await;
            drop(listing);
        });
    }

    pub(super) fn grace(&self) -> Duration {
        self.limits.lease_grace(self.parking.store.folder.is_some())
    }

    /// Takes an ended lease off the list, and puts its snapshot in its place if it has left one.
    pub(super) fn retire(self: &Arc<Self>, lease: &Arc<Lease>) {
        let id = &lease.terms.id;
        self.with_user_leases(&lease.user, |leases| {
            let is_listed =
                matches!(leases.open.get(id), Some(Entry::Awake(listed)) if Arc::ptr_eq(listed, lease));
            let Some(cause) = lease.ending().filter(|_| is_listed) else { return };
            let place = lease.life.place.lock().take();
            match lease.life.snapshot.lock().take() {
                Some(snapshot) => {
                    let dormant = self.keep_dormant(lease.user.clone(), snapshot, place, false);
                    leases.open.insert(id.clone(), Entry::Dormant(dormant));
                }
                None => leases.remember(id, cause),
            }
        });
        self.forget_removed_users();
    }

    /// Lists a lease that the start has found in the state folder.
    pub(super) fn register_saved(self: &Arc<Self>, user: &User, snapshot: Snapshot) {
        let id = snapshot.terms.id.clone();
        let place = Some(user.quotas.leases.count(1));
        self.with_user_leases(user, |leases| {
            leases.open.insert(id, Entry::Dormant(self.keep_dormant(user.clone(), snapshot, place, true)))
        });
    }

    fn keep_dormant(
        self: &Arc<Self>,
        user: User,
        snapshot: Snapshot,
        place: Option<Share>,
        is_saved: bool,
    ) -> Arc<Dormant> {
        let dormant = Dormant::new(user, snapshot, place, is_saved, self.limits, self.parking.store.clone());
        let Dormant { user, terms, .. } = &*dormant;
        let device = terms.device.clone();
        user.book.lapsed.add(Lapsed {
            lease: dormant.clone(),
            payer: user.payer(),
            device,
            has_private_worker: false,
        });
        // However long the server was away, a client that waited for it gets the time to come back.
        let least_life = if is_saved { self.limits.lease_ttl } else { Duration::ZERO };
        let leases = self.clone();
        let kept = dormant.clone();
        tokio::spawn(async move {
            let ending = kept.live(leases.grace(), least_life).await;
            kept.user.book.lapsed.remove(&*kept);
            if let Some(cause) = ending {
                leases.with_user_leases(&kept.user, |leases| leases.remember(&kept.terms.id, cause));
                leases.forget_removed_users();
            }
        });
        dormant
    }

    /// Finds a user's lease by its id. One that has lapsed is revived, and a dormant one woken.
    pub async fn find(self: &Arc<Self>, user: &User, id: &str) -> Result<Arc<Lease>> {
        loop {
            match self.entry(user, id)? {
                Entry::Awake(lease) => {
                    lease.revive();
                    if lease.ending().is_none() {
                        return Ok(lease);
                    }
                    self.retire(&lease);
                }
                Entry::Dormant(dormant) => Box::pin(self.wake(dormant, user)).await?,
            }
        }
    }

    pub(super) fn entry(&self, user: &User, id: &str) -> Result<Entry> {
        if id.is_empty() {
            refuse!(InvalidRequest, "lease_id is missing; open a lease with LeaseService.OpenLease first");
        }
        let known = self.with_user_leases(user, |leases| match leases.open.get(id) {
            Some(entry) => Some(Ok(entry.clone())),
            None => leases.ended.peek(id).cloned().map(Err),
        });
        known.or_else(|| self.lost.lock().get(key_of(id)).cloned().map(Err)).unwrap_or_else(|| {
            refuse!(
                LeaseNotFound,
                "the server has no such lease: it ended long ago, or the server has restarted without saving it. Open a new one"
            )
        })
    }

    pub fn find_by_ticket(&self, ticket: &str) -> Result<Arc<Lease>> {
        let Some(lease) = self.tickets.lock().get(ticket).cloned() else {
            refuse!(LeaseNotFound, "no open lease has that ticket; open a new one");
        };
        lease.revive();
        lease.ending().map_or(Ok(lease), Err)
    }

    pub async fn close(self: &Arc<Self>, user: &User, id: &str) -> Result<()> {
        self.end(user, id, Reason::LeaseNotFound, "the lease was closed").await
    }

    /// Ends a lease in whichever form it has by now. It fails if the lease had ended before.
    pub(super) async fn end(
        self: &Arc<Self>,
        user: &User,
        id: &str,
        reason: Reason,
        what_happened: &str,
    ) -> Result<()> {
        loop {
            match self.entry(user, id)? {
                Entry::Awake(lease) => {
                    let was_open = lease.ending().is_none();
                    let cause = lease.end(reason, what_happened);
                    self.retire(&lease);
                    if was_open && cause.reason() == reason {
                        return Ok(());
                    }
                }
                Entry::Dormant(dormant) => {
                    dormant.ending().map_or(Ok(()), Err)?;
                    dormant.end(reason, what_happened);
                    if !dormant.is_awake() {
                        dormant.discard().await;
                        return Ok(());
                    }
                    drop(dormant.busy.lock().await);
                }
            }
        }
    }

    pub fn background(&self, user: &User) -> Background {
        self.with_user_leases(user, |leases| leases.background.clone())
    }

    pub fn backlog_without_lease(&self, user: &User) -> Arc<Backlog> {
        self.with_user_leases(user, |leases| leases.calls_without_lease.clone())
    }

    pub(super) fn entries(&self) -> Vec<Entry> {
        self.users.lock().values().flat_map(|leases| leases.open.values()).cloned().collect()
    }

    /// Returns the time since any lease last had work, or `None` if none is awake.
    pub fn idle_time(&self) -> Option<Duration> {
        let idle_time = |entry| if let Entry::Awake(lease) = entry { Some(lease.idle_time()) } else { None };
        self.entries().into_iter().filter_map(idle_time).min()
    }

    fn visible_to(&self, user: &User) -> Vec<Entry> {
        let mut entries = self.entries();
        entries.retain(|entry| user.is_admin() || entry.user_and_number().0 == user);
        entries
    }

    /// Describes the open leases that the user may see, oldest first. An admin sees everybody's.
    pub fn usage(&self, user: &User) -> Vec<LeaseUsage> {
        let mut leases = Vec::from_iter(self.visible_to(user).iter().filter_map(Entry::usage));
        leases.sort_by_key(|lease| lease.number);
        leases
    }

    pub async fn end_by_number(self: &Arc<Self>, user: &User, number: u64) -> Result<()> {
        let Some(entry) = self.visible_to(user).into_iter().find(|entry| entry.user_and_number().1 == number)
        else {
            let others =
                if user.is_admin() { "" } else { " of yours, and only an admin may end another user's" };
            refuse!(LeaseNotFound, "there is no lease {number}{others}; `telegpu top` lists them");
        };
        let (owner, _) = entry.user_and_number();
        tracing::info!(user = owner.name, lease = number, by = user.name, "a lease was ended");
        self.end(owner, entry.id(), Reason::LeaseExpired, &format!("the lease was ended by {}", user.name))
            .await
    }

    fn forget_removed_users(&self) {
        self.users.lock().retain(|user, leases| !user.removed.is_cancelled() || !leases.open.is_empty());
    }

    fn with_user_leases<T>(&self, user: &User, action: impl FnOnce(&mut UserLeases) -> T) -> T {
        action(self.users.lock().entry(user.clone()).or_insert_with(|| {
            watch_limits_of(user);
            UserLeases {
                open: HashMap::new(),
                ended: LruCache::new(REMEMBERED_ENDINGS),
                calls_without_lease: Backlog::new(&self.limits, user),
                background: Background::default(),
            }
        }))
    }
}

impl UserLeases {
    fn remember(&mut self, id: &str, cause: Error) {
        self.open.remove(id);
        self.ended.put(id.to_owned(), cause);
    }
}

//! Opens leases, and finds them again by their ids, tickets and numbers.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_proto::v1::OpenLeaseRequest;

use super::lapsed::watch_limits_of;
use super::{Background, Backlog, Lease};
use crate::kernels::{Compiler, KernelCompiler, Kernels};
use crate::scheduler::{Need, Scheduler, give_way_on_device};
use crate::settings::{CHUNK_BYTES, Limits};
use crate::supervisor::{Device, Worker};
use crate::users::{Share, User};

const LEAST_REPLY_BYTES: u64 = 2 * CHUNK_BYTES;
const RETRY_AFTER: Duration = Duration::from_secs(1);
const REMEMBERED_ENDINGS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Leases {
    pub compiler: Arc<Compiler>,
    limits: Limits,
    users: Mutex<HashMap<User, UserLeases>>,
    /// The open leases, by their tickets for the same-host socket.
    tickets: Mutex<HashMap<String, Arc<Lease>>>,
    opened: AtomicU64,
}

struct UserLeases {
    /// The user's open leases, by their ids.
    open: HashMap<String, Arc<Lease>>,
    /// Why recent leases ended, for a caller who comes back to one.
    ended: LruCache<String, Error>,
    calls_without_lease: Arc<Backlog>,
    background: Background,
}

impl Leases {
    pub fn new(limits: Limits, compiler: Box<dyn KernelCompiler>) -> Arc<Self> {
        Arc::new(Self {
            compiler: Compiler::new(compiler),
            limits,
            users: Mutex::default(),
            tickets: Mutex::default(),
            opened: 0.into(),
        })
    }

    pub async fn open(
        self: &Arc<Self>,
        user: User,
        device: &Device,
        request: OpenLeaseRequest,
    ) -> Result<(String, Arc<Lease>)> {
        let place_on_device = device.leases.count(1);
        let own_kernels = request.own_kernels;
        let max_reply_bytes = match request.max_reply_bytes {
            0 => self.limits.max_message,
            stated if stated >= LEAST_REPLY_BYTES => stated.min(self.limits.max_message),
            stated => refuse!(
                InvalidRequest,
                "max_reply_bytes is {stated}, which a download's chunks would pass; allow at least {LEAST_REPLY_BYTES}"
            ),
        };
        let Some(place) = user.quotas.leases.try_take(1) else {
            let problem = format!(
                "you may hold {} leases (--max-leases), and do; close some",
                user.quotas.leases.limit()
            );
            return Err(Reason::QueueFull.error(problem).with_retry_after(RETRY_AFTER));
        };
        let private = if own_kernels { Some(self.private_worker(&user, device).await?) } else { None };
        let (private, private_place) = private.unzip();
        let scheduler =
            private.as_ref().map_or_else(|| device.scheduler(), |worker| Ok(worker.scheduler.clone()))?;
        let id = format!("{:032x}", rand::random::<u128>());
        let kernels = own_kernels.then(|| Kernels::new(self.compiler.clone()));
        let number = self.opened.fetch_add(1, Relaxed) + 1;
        let backlog = Backlog::new(&self.limits, &user);
        let mut lease = Lease::new(
            number,
            user.clone(),
            scheduler,
            self.limits,
            backlog,
            self.background(&user),
            kernels,
        );
        lease.max_reply_bytes = max_reply_bytes;
        let lease = Arc::new(lease);
        lease.life.places.lock().extend(private_place.into_iter().chain([place, place_on_device]));
        self.with_user_leases(&user, |user_leases| user_leases.open.insert(id.clone(), lease.clone()));
        self.tickets.lock().insert(lease.ticket.clone(), lease.clone());
        tracing::debug!(user = user.name, lease = number, device = device.label, "a lease was opened");
        let leases = self.clone();
        let key = id.clone();
        let opened = lease.clone();
        tokio::spawn(async move {
            let cause = lease.live().await;
            drop(private);
            leases.tickets.lock().remove(&lease.ticket);
            leases.retire(&user, &key, cause);
        });
        Ok((id, opened))
    }

    async fn private_worker(&self, user: &User, device: &Device) -> Result<(Worker, Share)> {
        user.check_may_run_kernels()?;
        let Some(place) = user.quotas.private_workers.try_take(1) else {
            let limit = user.quotas.private_workers.limit();
            let problem = format!(
                "you may hold {limit} leases with their own kernels (--max-private-workers); close one"
            );
            return Err(Reason::QueueFull.error(problem).with_retry_after(RETRY_AFTER));
        };
        if !user.book.has_free_row()
            && let Some(lease) = user.book.lapsed.oldest(|entry| entry.has_private_worker)
            && lease.give_way("the limit on workers")
        {
            lease.released().await;
        }
        if let Ok(scheduler) = device.scheduler() {
            give_way_on_device(&user.book, &scheduler, Need::exactly(device.info.context_bytes)).await;
        }
        Ok((device.private_worker(user, self.limits.max_operation_time).await?, place))
    }

    /// Finds a user's lease by its id, and revives it if it has lapsed.
    pub fn find(&self, user: &User, id: &str) -> Result<Arc<Lease>> {
        if id.is_empty() {
            refuse!(InvalidRequest, "lease_id is missing; open a lease with LeaseService.OpenLease first");
        }
        self.with_user_leases(user, |user_leases| match (user_leases.open.get(id), user_leases.ended.peek(id)) {
            (Some(lease), _) => revived(lease.clone()),
            (None, Some(cause)) => Err(cause.clone()),
            (None, None) => refuse!(
                LeaseNotFound,
                "the server has no such lease: it ended long ago, or the server has restarted. Open a new one"
            ),
        })
    }

    pub fn find_by_ticket(&self, ticket: &str) -> Result<Arc<Lease>> {
        let found = self.tickets.lock().get(ticket).cloned();
        revived(
            found.ok_or_else(|| {
                Reason::LeaseNotFound.error("no open lease has that ticket; open a new one")
            })?,
        )
    }

    pub fn close(&self, user: &User, id: &str) -> Result<()> {
        let cause = self.find(user, id)?.end(Reason::LeaseNotFound, "the lease was closed");
        self.retire(user, id, cause);
        Ok(())
    }

    /// Makes an unregistered lease, for a call that names none.
    pub fn for_one_call(&self, user: User, scheduler: Arc<Scheduler>) -> Arc<Lease> {
        let backlog = self.backlog_without_lease(&user);
        let background = self.background(&user);
        Arc::new(Lease::new(0, user, scheduler, self.limits, backlog, background, None))
    }

    pub fn background(&self, user: &User) -> Background {
        self.with_user_leases(user, |user_leases| user_leases.background.clone())
    }

    pub fn backlog_without_lease(&self, user: &User) -> Arc<Backlog> {
        self.with_user_leases(user, |user_leases| user_leases.calls_without_lease.clone())
    }

    fn all(&self) -> Vec<Arc<Lease>> {
        self.users.lock().values().flat_map(|user_leases| user_leases.open.values()).cloned().collect()
    }

    /// Returns the time since any lease last had work, or `None` if there is no lease.
    pub fn idle_time(&self) -> Option<Duration> {
        self.all().iter().map(|lease| lease.idle_time()).min()
    }

    /// Returns the open leases that the user may see, oldest first. An admin sees everybody's.
    pub fn visible_to(&self, user: &User) -> Vec<Arc<Lease>> {
        let mut leases = self.all();
        leases.retain(|lease| lease.ending().is_none() && (user.is_admin() || lease.user == *user));
        leases.sort_by_key(|lease| lease.number);
        leases
    }

    pub fn end_by_number(&self, user: &User, number: u64) -> Result<()> {
        let Some(lease) = self.visible_to(user).into_iter().find(|lease| lease.number == number) else {
            let others =
                if user.is_admin() { "" } else { " of yours, and only an admin may end another user's" };
            refuse!(LeaseNotFound, "there is no lease {number}{others}; `telegpu top` lists them");
        };
        tracing::info!(user = lease.user.name, lease = number, by = user.name, "a lease was ended");
        lease.end(Reason::LeaseExpired, format_args!("the lease was ended by {}", user.name));
        Ok(())
    }

    fn retire(&self, user: &User, id: &str, cause: Error) {
        self.with_user_leases(user, |user_leases| {
            if user_leases.open.remove(id).is_some() {
                user_leases.ended.put(id.to_owned(), cause);
            }
        });
        self.users
            .lock()
            .retain(|user, user_leases| !user.removed.is_cancelled() || !user_leases.open.is_empty());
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

fn revived(lease: Arc<Lease>) -> Result<Arc<Lease>> {
    lease.revive();
    lease.ending().map_or(Ok(lease), Err)
}

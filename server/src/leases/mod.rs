//! Leases: who owns which handles, and in what order their commands take effect.
//!
//! A command waits for room in the `backlog`, is checked against the lease's `handles` by `admit`,
//! which gives it its place in the `order`, and then runs as a `job`.

mod admit;
mod backlog;
mod blueprint;
mod handles;
mod job;
mod lease;
mod order;
mod replies;
mod stream;
mod transfer;

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_worker::libraries::Selection;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub use lease::Lease;
pub use stream::Attachment;
pub use transfer::{Claim, Direction};

use crate::config::Limits;
use crate::kernels::{Compiler, Kernels};
use crate::middleware::User;
use crate::scheduler::Scheduler;
use crate::supervisor::{Device, Worker};
use backlog::Backlog;

const REMEMBERED_ENDINGS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub struct Leases {
    pub compiler: Arc<Compiler>,
    limits: Limits,
    users: Mutex<HashMap<User, Holdings>>,
}

struct Holdings {
    open: HashMap<String, Arc<Lease>>,
    /// Why recent leases ended, for a caller who comes back to one.
    ended: LruCache<String, Error>,
    calls_without_lease: Arc<Backlog>,
    private_workers: Arc<Semaphore>,
}

impl Leases {
    pub fn new(limits: Limits, libraries: Selection) -> Arc<Self> {
        Arc::new(Self { compiler: Compiler::new(limits, libraries), limits, users: Mutex::default() })
    }

    pub async fn open(
        self: &Arc<Self>,
        user: User,
        device: &Device,
        own_kernels: bool,
    ) -> Result<(String, Arc<Lease>)> {
        let private = if own_kernels { Some(self.private_worker(&user, device).await?) } else { None };
        let scheduler = private
            .as_ref()
            .map_or_else(|| device.scheduler(), |(worker, _)| Ok(worker.scheduler.clone()))?;
        let (id, kernels) = (
            format!("{:032x}", rand::random::<u128>()),
            own_kernels.then(|| Kernels::new(self.compiler.clone())),
        );
        let lease = Lease::new(user.clone(), scheduler, self.limits, Backlog::new(&self.limits), kernels);
        self.with_holdings(&user, |holdings| {
            if holdings.open.len() >= self.limits.max_leases.get() {
                refuse!(
                    QueueFull,
                    "you hold {} leases, which is the limit (--max-leases); close some",
                    holdings.open.len()
                );
            }
            holdings.open.insert(id.clone(), lease.clone());
            Ok(())
        })?;
        let (leases, key, opened) = (self.clone(), id.clone(), lease.clone());
        tokio::spawn(async move {
            let cause = lease.live().await;
            drop(private);
            leases.retire(&user, &key, cause);
        });
        Ok((id, opened))
    }

    async fn private_worker(&self, user: &User, device: &Device) -> Result<(Worker, OwnedSemaphorePermit)> {
        let Ok(permit) =
            self.with_holdings(user, |holdings| holdings.private_workers.clone()).try_acquire_owned()
        else {
            let limit = self.limits.max_private_workers;
            refuse!(
                QueueFull,
                "you may hold {limit} leases with their own kernels (--max-private-workers); close one"
            );
        };
        Ok((device.private_worker(self.limits.max_operation_time).await?, permit))
    }

    pub fn find(&self, user: &User, id: &str) -> Result<Arc<Lease>> {
        if id.is_empty() {
            refuse!(InvalidRequest, "lease_id is missing; open a lease with LeaseService.OpenLease first");
        }
        self.with_holdings(user, |holdings| match (holdings.open.get(id), holdings.ended.peek(id)) {
            (Some(lease), _) => lease.ending().map_or_else(|| Ok(lease.clone()), Err),
            (None, Some(cause)) => Err(cause.clone()),
            (None, None) => refuse!(
                LeaseNotFound,
                "the server has no such lease: it ended long ago, or the server has restarted. Open a new one"
            ),
        })
    }

    pub fn close(&self, user: &User, id: &str) -> Result<()> {
        let cause = self.find(user, id)?.end(Reason::LeaseNotFound, "the lease was closed");
        self.retire(user, id, cause);
        Ok(())
    }

    /// A lease that nobody can name, for one call.
    pub fn for_one_call(&self, user: User, scheduler: Arc<Scheduler>) -> Arc<Lease> {
        let backlog = self.with_holdings(&user, |holdings| holdings.calls_without_lease.clone());
        Lease::new(user, scheduler, self.limits, backlog, None)
    }

    pub fn count_on(&self, device: &Device) -> usize {
        let users = self.users.lock();
        users
            .values()
            .flat_map(|holdings| holdings.open.values())
            .filter(|lease| lease.scheduler.link.label == device.label)
            .count()
    }

    fn retire(&self, user: &User, id: &str, cause: Error) {
        self.with_holdings(user, |holdings| {
            holdings.open.remove(id).map(|_| holdings.ended.put(id.to_owned(), cause))
        });
    }

    fn with_holdings<T>(&self, user: &User, action: impl FnOnce(&mut Holdings) -> T) -> T {
        action(self.users.lock().entry(user.clone()).or_insert_with(|| Holdings {
            open: HashMap::new(),
            ended: LruCache::new(REMEMBERED_ENDINGS),
            calls_without_lease: Backlog::new(&self.limits),
            private_workers: Arc::new(Semaphore::new(self.limits.max_private_workers.into())),
        }))
    }
}

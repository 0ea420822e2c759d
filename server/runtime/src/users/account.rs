//! One user: their rights, and what they hold of each quota.

use std::hash::{Hash, Hasher};
use std::num::NonZeroU64;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::RwLock;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_shm::Payer;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

use super::{Allowance, MemoryBook, Share};
use crate::settings::Limits;

/// Graphs take host memory for each node, so a user's are limited to this many times `--max-nodes` nodes in all.
const FULL_GRAPHS: u64 = 16;
/// How many tensors a user's prepared launches may name in all. Each takes about 200 bytes, in the front and
/// the worker together.
const MAX_PREPARED_TENSORS: u64 = 1 << 17;
/// A user may have this many plans in the making, each of which takes threads of a worker.
const PLANS_AT_ONCE: usize = 3;

/// The user to whom a request's leases, queues and limits belong. Two are equal if they share an account.
#[derive(Clone)]
pub struct User {
    account: Arc<Account>,
    /// This is cancelled once the token that the caller showed is no longer valid. The account can outlive the token.
    pub revoked: CancellationToken,
    /// On a server with no users file, a guest shares the owner's account but not its roles. This text tells
    /// a guest how to get them, and is `None` for anyone else.
    guest_remedy: Option<Arc<str>>,
}

pub struct Account {
    pub name: String,
    profile: RwLock<Profile>,
    payer: Arc<Payer>,
    pub book: Arc<MemoryBook>,
    pub removed: CancellationToken,
    pub quotas: Quotas,
    /// Bytes of every tensor that a command has named, whether or not it has been allocated yet.
    pub promised_bytes: AtomicU64,
    device_nanoseconds: AtomicU64,
    planning_turns: Arc<Semaphore>,
}

/// A user's roles and quotas. A quota that is absent is the server's default.
#[derive(Clone, Default)]
pub struct Profile {
    /// This tells the user from a later one of the same name.
    pub id: String,
    pub admin: bool,
    pub own_kernels: bool,
    pub weight: Option<f64>,
    pub memory: Option<u64>,
    pub disk: Option<u64>,
    pub leases: Option<u64>,
    pub private_workers: Option<u64>,
    pub objects: Option<u64>,
    pub queued_commands: Option<NonZeroU64>,
    pub queued_bytes: Option<u64>,
}

#[derive(Default)]
pub struct Quotas {
    pub calls: Arc<Allowance>,
    /// Counts the open calls that are not streams, until their replies are sent. It has no limit, and only
    /// tells a draining server whether work remains.
    pub single_calls: Arc<Allowance>,
    pub incoming_bytes: Arc<Allowance>,
    pub shared_bytes: Arc<Allowance>,
    pub leases: Arc<Allowance>,
    pub private_workers: Arc<Allowance>,
    pub objects: Arc<Allowance>,
    pub nodes: Arc<Allowance>,
    pub queued_commands: Arc<Allowance>,
    pub queued_bytes: Arc<Allowance>,
    pub kept_reply_bytes: Arc<Allowance>,
    /// The inputs and outputs of the launches that the user's leases keep prepared.
    pub prepared_tensors: Arc<Allowance>,
    /// The user's tensors in the state folder.
    pub disk_bytes: Arc<Allowance>,
    /// The user's tensors that are parked in host memory. It has no limit, since the budget is the whole server's.
    pub parked_host_bytes: Arc<Allowance>,
}

impl User {
    pub fn new(name: &str, book: &Arc<MemoryBook>) -> anyhow::Result<Self> {
        let account = Arc::new(Account {
            name: name.to_owned(),
            profile: RwLock::default(),
            payer: book.column()?,
            book: book.clone(),
            removed: CancellationToken::new(),
            quotas: Quotas::default(),
            promised_bytes: 0.into(),
            device_nanoseconds: 0.into(),
            planning_turns: Arc::new(Semaphore::new(PLANS_AT_ONCE)),
        });
        Ok(Self { revoked: account.removed.child_token(), account, guest_remedy: None })
    }

    pub fn with_new_token(&self) -> Self {
        Self { revoked: self.removed.child_token(), ..self.clone() }
    }

    pub fn as_guest(&self, remedy: String) -> Self {
        Self { guest_remedy: Some(remedy.into()), ..self.clone() }
    }

    pub fn is_admin(&self) -> bool {
        self.guest_remedy.is_none() && self.profile.read().admin
    }

    /// Fails for a guest. `action` completes the words "only the server's owner may".
    pub fn check_not_guest(&self, action: &str) -> Result<()> {
        match &self.guest_remedy {
            Some(remedy) => refuse!(PermissionDenied, "only the server's owner may {action}. {remedy}"),
            None => Ok(()),
        }
    }

    pub fn check_admin(&self, action: &str) -> Result<()> {
        self.check_not_guest(action)?;
        if !self.is_admin() {
            refuse!(PermissionDenied, "only an admin may {action}; ask one");
        }
        Ok(())
    }

    pub fn check_may_run_kernels(&self) -> Result<()> {
        self.check_not_guest("run their own kernels")?;
        if !self.profile.read().own_kernels {
            refuse!(
                PermissionDenied,
                "{} may not run their own kernels; ask the admin for own_kernels in the users file",
                self.name
            );
        }
        Ok(())
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    #[cfg(test)]
    pub fn for_test(weight: f64) -> Self {
        static BOOK: std::sync::LazyLock<Arc<MemoryBook>> =
            std::sync::LazyLock::new(|| MemoryBook::new().unwrap());
        let user = Self::new("test", &BOOK).unwrap();
        user.profile.write().weight = Some(weight);
        user
    }
}

impl Account {
    /// Sets the user's roles and quotas. Lowering a quota takes nothing away, and only refuses new requests.
    pub fn apply(&self, profile: Profile, limits: &Limits) {
        let queued_bytes = profile.queued_bytes.unwrap_or(limits.max_user_queued_bytes);
        for (allowance, limit) in [
            (&self.quotas.calls, limits.max_calls.get() as u64),
            (&self.quotas.incoming_bytes, limits.max_incoming_bytes.max(limits.max_message)),
            (&self.quotas.shared_bytes, limits.max_shared_memory),
            (&self.quotas.leases, profile.leases.unwrap_or(limits.max_leases.get() as u64)),
            (
                &self.quotas.private_workers,
                profile.private_workers.unwrap_or(limits.max_private_workers.into()),
            ),
            (&self.quotas.objects, profile.objects.unwrap_or(limits.max_user_handles.get() as u64)),
            (&self.quotas.nodes, FULL_GRAPHS.saturating_mul(limits.max_nodes.get() as u64)),
            (
                &self.quotas.queued_commands,
                profile.queued_commands.map_or(limits.max_user_queued_commands.get() as u64, u64::from),
            ),
            (&self.quotas.queued_bytes, queued_bytes),
            (&self.quotas.kept_reply_bytes, queued_bytes),
            (&self.quotas.prepared_tensors, MAX_PREPARED_TENSORS),
            (&self.quotas.disk_bytes, profile.disk.unwrap_or(limits.max_user_disk)),
        ] {
            allowance.set_limit(limit);
        }
        self.book.tally.set_limit(self.payer(), profile.memory.or(limits.max_user_memory));
        *self.profile.write() = profile;
    }

    pub fn open_call(&self) -> Result<Share> {
        self.quotas.calls.try_take(1).ok_or_else(|| {
            let limit = self.quotas.calls.limit();
            let problem =
                format!("you have {limit} calls open, which is the limit (--max-calls); let some end");
            Reason::QueueFull.error(problem).with_retry_after(Duration::from_millis(100))
        })
    }

    pub fn weight(&self) -> f64 {
        self.profile.read().weight.unwrap_or(1.0)
    }

    pub async fn planning_turn(&self) -> Option<OwnedSemaphorePermit> {
        self.planning_turns.clone().acquire_owned().await.ok()
    }

    pub fn payer(&self) -> Payer {
        *self.payer
    }

    pub fn id(&self) -> String {
        self.profile.read().id.clone()
    }

    pub fn device_memory(&self) -> u64 {
        self.book.held_on_devices(self.payer())
    }

    pub fn parked_bytes(&self) -> u64 {
        self.quotas.parked_host_bytes.used() + self.quotas.disk_bytes.used()
    }

    /// Returns the part of the parked tensors that counts against the quota.
    pub fn charged_while_parked(&self) -> u64 {
        self.book.held_while_parked(self.payer())
    }

    /// Returns all that counts against the user's quota of memory.
    pub fn memory(&self) -> u64 {
        self.book.tally.held(self.payer())
    }

    pub fn memory_quota(&self) -> Option<u64> {
        self.book.tally.limit(self.payer())
    }

    pub fn add_device_time(&self, time: Duration) {
        self.device_nanoseconds.fetch_add(time.as_nanos() as u64, Relaxed);
    }

    pub fn device_time(&self) -> Duration {
        Duration::from_nanos(self.device_nanoseconds.load(Relaxed))
    }

    pub fn removal(&self) -> Error {
        Reason::Unauthenticated.error(format!("the user {} was removed, or given a new token", self.name))
    }
}

impl Deref for User {
    type Target = Account;

    fn deref(&self) -> &Account {
        &self.account
    }
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.account, &other.account)
    }
}

impl Eq for User {}

impl Hash for User {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.payer().hash(state);
    }
}

//! A lease's tensors on its device, and parking all of them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, Size, TensorSpec};
use telegpu_ipc::messages::Request;
use tokio::sync::{OwnedRwLockWriteGuard, RwLock};

use super::line::PlaceInLine;
use super::parked::Parked;
use super::reservations::Reservations;
use super::store::{Source, Store, Stored};
use super::whereabouts::Holdings;
use crate::scheduler::{DeviceTensor, Scheduler};
use crate::supervisor::Completion;
use crate::users::{Allowance, User};

/// A lease that could not be parked is left alone for this long.
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A cautious rate for moving tensors, in bytes a second.
const MOVING_RATE: f64 = 2e9;

pub struct Residence {
    pub(super) user: User,
    pub(super) scheduler: Arc<Scheduler>,
    pub(super) store: Arc<Store>,
    pub(super) siblings: Arc<Siblings>,
    /// The lease's number, and the name that its files start with.
    pub(super) number: u64,
    key: String,
    pub holdings: Arc<Holdings>,
    /// Every tensor that the lease's commands have made. Queued commands may need some that no handle names any more.
    tensors: Mutex<Vec<Weak<DeviceTensor>>>,
    /// A command shares this lock while it uses the device, and parking has it alone.
    pub(super) gate: Arc<RwLock<()>>,
    /// Only one of the lease's commands at a time looks for room, and restores tensors.
    pub(super) entrance: tokio::sync::Mutex<()>,
    /// The scratch of its long runs that are under way.
    pub(super) long_scratch: Arc<Allowance>,
    /// The tensors that its running commands make.
    pub(super) being_made: Arc<Allowance>,
    pub(super) history: Mutex<History>,
    /// Whether it has computed anything, or begun to write over a tensor. From then on, a refusal could cost it work.
    has_begun_work: AtomicBool,
    /// This is set once the quota has left its tensors uncounted, or such tensors have come back beside them.
    pub(super) takes_turns_at_quota: AtomicBool,
    /// The largest quota under which it has worked.
    pub(super) largest_quota: AtomicU64,
    made: Instant,
    /// Milliseconds from `made` until a command last came or ended.
    latest_use: AtomicU64,
    /// How long the lease had been idle when it woke.
    pub earlier_idleness: OnceLock<Duration>,
}

/// The leases of one user that are awake, on all devices.
#[derive(Default)]
pub struct Siblings {
    pub(super) residences: Mutex<Vec<Weak<Residence>>>,
    /// The parts of the quota that have been promised to requests.
    pub(super) reservations: Arc<Reservations>,
}

/// What decides who gives way to whom.
#[derive(Default)]
pub(super) struct History {
    pub is_waiting: bool,
    pub place: PlaceInLine,
    /// When its latest turn began, which is when tensors came back or a long wait ended.
    pub turn_began: Option<Instant>,
    /// The most scratch that one of its runs has needed since.
    pub turn_scratch: u64,
    /// The lease for which this one was parked while it had work to do.
    pub gave_way_to: Weak<Residence>,
    /// When and why parking last failed.
    pub obstacle: Option<(Instant, Error)>,
    /// When a command last found no room, with words for its error.
    pub shortage: Option<(Instant, Error)>,
    pub oversize: Option<Oversize>,
}

/// A lease has this from when it becomes too large for its device or its quota.
#[derive(Clone, Copy)]
pub(super) struct Oversize {
    pub limit: u64,
    /// The least size that the lease has had since.
    pub least: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// Its client will soon be back, so host memory comes first.
    ShortStay,
    /// It should outlive the server, so the disk comes first.
    LongStay,
}

impl History {
    pub fn begin_turn(&mut self) {
        self.turn_began = Some(Instant::now());
        self.turn_scratch = 0;
    }
}

impl Residence {
    pub fn new(
        user: User,
        scheduler: Arc<Scheduler>,
        store: Arc<Store>,
        siblings: Arc<Siblings>,
        number: u64,
        key: String,
    ) -> Arc<Self> {
        Arc::new(Self {
            largest_quota: user.memory_quota().unwrap_or(u64::MAX).into(),
            user,
            scheduler,
            store,
            siblings,
            number,
            key,
            holdings: Arc::default(),
            tensors: Mutex::default(),
            gate: Arc::default(),
            entrance: Default::default(),
            long_scratch: Arc::default(),
            being_made: Arc::default(),
            history: Mutex::default(),
            has_begun_work: false.into(),
            takes_turns_at_quota: false.into(),
            made: Instant::now(),
            latest_use: 0.into(),
            earlier_idleness: OnceLock::new(),
        })
    }

    /// Makes a tensor that is parked with the lease's others.
    pub fn tensor(&self, spec: TensorSpec) -> Result<Arc<DeviceTensor>> {
        self.scheduler.check_fit(&self.user, &spec)?;
        Ok(self.tensor_of_any_size(spec))
    }

    /// Makes a tensor whose values are parked already.
    pub fn parked_tensor(&self, spec: TensorSpec, values: Arc<Parked>) -> Arc<DeviceTensor> {
        let tensor = self.tensor_of_any_size(spec);
        tensor.start_parked(values);
        self.takes_turns_at_quota.store(true, Relaxed);
        tensor
    }

    fn tensor_of_any_size(&self, spec: TensorSpec) -> Arc<DeviceTensor> {
        let tensor = DeviceTensor::new(&self.scheduler, &self.user, spec, Some(self.holdings.clone()));
        let mut tensors = self.tensors.lock();
        // Freed tensors are pruned only when the list is full. Otherwise each command would scan all of them.
        if tensors.len() == tensors.capacity() {
            tensors.retain(|tensor| tensor.strong_count() > 0);
            let living = tensors.len();
            tensors.reserve(living);
        }
        tensors.push(Arc::downgrade(&tensor));
        tensor
    }

    pub(super) fn tensors(&self) -> Vec<Arc<DeviceTensor>> {
        self.tensors.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn note_use(&self) {
        self.latest_use.store((self.made.elapsed().as_millis() as u64).max(1), Relaxed);
    }

    pub fn note_work(&self) {
        self.has_begun_work.store(true, Relaxed);
    }

    /// A lease that has no work to lose gets an error after `--memory-wait`. Any other gets its turn, however long that takes.
    pub(super) fn is_newcomer(&self) -> bool {
        !self.has_begun_work.load(Relaxed)
            && self.holdings.parked_bytes() == 0
            && self.history.lock().turn_began.is_none()
    }

    /// Returns a number that changes whenever the lease is used.
    pub fn latest_use(&self) -> u64 {
        self.latest_use.load(Relaxed)
    }

    pub fn unused_for(&self) -> Duration {
        match self.latest_use() {
            0 => self.made.elapsed() + self.earlier_idleness.get().copied().unwrap_or_default(),
            latest => self.made.elapsed().saturating_sub(Duration::from_millis(latest)),
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.history.lock().is_waiting
    }

    /// Estimates how long parking would take.
    pub(super) fn moving_time(&self) -> Duration {
        Duration::from_secs_f64(self.holdings.device_bytes() as f64 / MOVING_RATE)
    }

    /// Returns why parking failed, if it did so a moment ago.
    pub fn obstacle(&self) -> Option<Error> {
        let history = self.history.lock();
        history
            .obstacle
            .as_ref()
            .filter(|(when, _)| when.elapsed() < RETRY_AFTER)
            .map(|(_, cause)| cause.clone())
    }

    /// Keeps parking off for as long as the result lives. It gives `None` while the lease is being parked.
    pub fn try_hold(&self) -> Option<impl Drop> {
        self.gate.try_read().ok()
    }

    /// Keeps the lease's commands off the device. It gives `None` while one is there.
    pub fn try_close_gate(&self) -> Option<OwnedRwLockWriteGuard<()>> {
        self.gate.clone().try_write_owned().ok()
    }

    /// Waits until the commands on the device have ended, and keeps further ones off it.
    pub async fn close_gate(&self) -> OwnedRwLockWriteGuard<()> {
        self.gate.clone().write_owned().await
    }

    /// Parks every tensor that is on the device. If this fails or is dropped, each is still whole in one place.
    pub async fn park(&self, _gate: OwnedRwLockWriteGuard<()>, purpose: Purpose) -> Result<()> {
        let start = Instant::now();
        let mut left = self.tensors();
        left.retain(|tensor| tensor.is_on_device());
        // The smallest come first, so that a budget which is too small for all is not left unused.
        left.sort_by_key(|tensor| tensor.spec.bytes());
        let bytes: u64 = left.iter().map(|tensor| tensor.spec.bytes()).sum();
        let mut obstacles = Vec::new();
        for is_to_disk in [purpose == Purpose::LongStay, purpose == Purpose::ShortStay] {
            if left.is_empty() {
                break;
            }
            let stored = match is_to_disk {
                true => {
                    let sources = Vec::from_iter(left.iter().cloned().map(Source::Device));
                    self.store.to_disk(&self.user, &self.key, &sources).await
                }
                false => self.store.to_memory(&self.user, &left).await,
            };
            match stored {
                Ok(stored) => {
                    obstacles.extend((stored.len() < left.len()).then(|| self.store.budget_is_used_up()));
                    self.leave_device(left.drain(..stored.len()).collect(), stored).await;
                }
                Err(cause) => obstacles.push(cause),
            }
        }
        if !left.is_empty() {
            return Err(self.note_obstacles(obstacles));
        }
        if bytes > 0 {
            let user = &self.user.name;
            tracing::info!(user, lease = self.number, "parked {} in {:.1?}", Size(bytes), start.elapsed());
        }
        Ok(())
    }

    async fn leave_device(&self, tensors: Vec<Arc<DeviceTensor>>, stored: Vec<Stored>) {
        for (tensor, stored) in tensors.iter().zip(stored) {
            tensor.leave_device(stored);
        }
        // Until the worker has freed them, a charge here would count them twice.
        drop(self.scheduler.link.request(self.user.payer(), Request::CatchUp, ()).wait().await);
        tensors.iter().for_each(|tensor| tensor.charge_while_parked());
    }

    /// The error's reason is `QuotaExceeded` only if nothing but limits was in the way.
    fn note_obstacles(&self, obstacles: Vec<Error>) -> Error {
        let reason = obstacles.iter().map(Error::reason).find(|&reason| reason != Reason::QuotaExceeded);
        let causes = Vec::from_iter(obstacles.iter().map(Error::message)).join(", and ");
        let cause = reason.unwrap_or(Reason::QuotaExceeded).error(causes);
        let earlier = self.history.lock().obstacle.replace((Instant::now(), cause.clone()));
        if earlier.is_none_or(|(_, earlier)| earlier.reason() != cause.reason()) {
            tracing::warn!(user = self.user.name, lease = self.number, "a lease cannot be parked: {cause}");
        }
        cause
    }

    /// Hands the memory that parking has freed back to the driver, for other processes.
    pub fn trim(&self) -> Completion {
        self.scheduler.link.request(self.user.payer(), Request::Trim, ())
    }

    /// Stops counting the parked tensors against their user's quota, and says whether any was counted.
    pub fn waive_charges(&self) -> bool {
        self.takes_turns_at_quota.store(true, Relaxed);
        self.tensors().iter().filter(|tensor| tensor.waive_charge()).count() > 0
    }
}

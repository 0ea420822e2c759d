//! Decides which leases leave a device, so that a request finds memory.
//!
//! Idle leases go first, the longest idle before the others. Of leases that all wait for memory, one goes on, and the
//! others make way: the one whose turn it is, or else the largest. A busy lease is interrupted only for one that has
//! work to lose, and only after a stay that is long beside the time of moving it. Long runs whose scratch does not fit
//! together go in turn.

use std::cmp::Reverse;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use telegpu_graph::{Error, Reason};
use telegpu_ipc::messages::Report;
use tokio::time::timeout;

use super::reservations::{Mark, Reservation, Reservations};
use super::residence::{Purpose, Residence, Siblings};
use super::store::Store;
use crate::scheduler::{Scheduler, end_lapsed_for};
use crate::settings::Limits;
use crate::users::{Allowance, User};

/// A busy lease stays for this many times as long as it takes to move it.
const STAY_PER_MOVE: u32 = 10;
/// How long a busy lease's running commands get to end, before it is left alone.
const TIME_TO_INTERRUPT: Duration = Duration::from_secs(5);
/// One part in this many is asked for on top of a need, for the allocator's rounding.
pub(super) const ROUNDING_SHARE: u64 = 16;
/// How often the worker is asked, before a request joins those that wait for a lease to be parked.
const MEASUREMENTS: usize = 3;

/// The device memory that a request is about to take.
#[derive(Clone, Copy, Default)]
pub struct Need {
    pub tensors: u64,
    /// This is needed only during the run, and the plan may have it already.
    pub scratch: u64,
    /// Whether the run may hold its scratch for so long that the worker lets no other request wait for it.
    pub is_long: bool,
    /// These tensors come back from parking.
    pub parked: u64,
    /// Their user's quota does not count this part of them yet, since the lease has been dormant.
    pub uncharged: u64,
}

/// The leases of one device, whichever worker they use.
pub struct Room {
    store: Arc<Store>,
    pub(super) limits: Limits,
    residences: Mutex<Vec<Weak<Residence>>>,
    count: AtomicU64,
    /// The scratch of the long runs that are under way.
    pub(super) long_scratch: Arc<Allowance>,
    /// The tensors that running commands make, which their leases' holdings may not count yet.
    pub(super) being_made: Arc<Allowance>,
    pub(super) reservations: Arc<Reservations>,
    /// This is held while leases are chosen and parked, so that the room goes to whoever made it.
    choosing: tokio::sync::Mutex<()>,
}

/// Keeps a lease among those that may be parked.
pub struct Listing {
    room: Arc<Room>,
    siblings: Arc<Siblings>,
    residence: Weak<Residence>,
}

pub(super) struct Asker<'a> {
    pub user: &'a User,
    pub scheduler: &'a Arc<Scheduler>,
    pub residence: Option<&'a Arc<Residence>>,
    pub may_interrupt: bool,
}

pub(super) enum Shortage {
    /// The memory is held by leases that are in use.
    ForNow,
    /// No tensor has to move, since the request fits once other leases' runs have ended.
    OfScratch,
    /// The user's quota has no room for what the request makes. The words say why not, if parking has a part in that.
    Quota(Option<String>),
    /// Waiting would not help. The words say why not, if parking has a part in that.
    ForGood(Option<String>),
}

/// What the worker could give to one request, if nothing were reserved.
struct Supply {
    /// The report may lack what has been reserved since this.
    mark: Mark,
    /// This much is free or cached.
    at_once: u64,
    /// This counts the scratch of runs that are under way, for which the worker waits by itself.
    soon: u64,
    /// This counts the scratch of other leases' long runs too.
    eventually: u64,
    /// So much must stay free of this request's tensors, for the runs of a lease whose turn it is.
    spared: u64,
}

impl Need {
    pub fn of_tensors(tensors: u64) -> Self {
        Self { tensors, ..Self::default() }
    }

    pub fn total(self) -> u64 {
        self.tensors.saturating_add(self.scratch).saturating_add(self.parked)
    }
}

impl Room {
    pub(super) fn new(store: Arc<Store>, limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            store,
            limits,
            residences: Mutex::default(),
            count: 0.into(),
            long_scratch: Arc::default(),
            being_made: Arc::default(),
            reservations: Arc::default(),
            choosing: Default::default(),
        })
    }

    pub(crate) fn list(self: &Arc<Self>, residence: &Arc<Residence>) -> Listing {
        self.residences.lock().push(Arc::downgrade(residence));
        self.count.fetch_add(1, SeqCst);
        residence.siblings.residences.lock().push(Arc::downgrade(residence));
        Listing {
            room: self.clone(),
            siblings: residence.siblings.clone(),
            residence: Arc::downgrade(residence),
        }
    }

    /// Returns whether the worker has to be asked before this much is taken. `own` counts the asker among the leases.
    pub fn may_be_short(&self, scheduler: &Scheduler, need: Need, own: u64) -> bool {
        let reserved =
            || self.reservations.since(self.reservations.mark()).saturating_add(self.long_scratch.used());
        need.total() > 0
            && self.count.load(SeqCst) > own
            && (scheduler.may_lack(need.total().saturating_add(reserved()))
                || (need.tensors > 0 && scheduler.has_old_report()))
    }

    /// Parks idle leases for a request that has no lease, and waits for no busy one. The worker has the last word.
    pub async fn make_for(
        self: &Arc<Self>,
        scheduler: &Arc<Scheduler>,
        user: &User,
        need: Need,
    ) -> Option<Reservation> {
        if !self.may_be_short(scheduler, need, 0) {
            return None;
        }
        let asker = Asker { user, scheduler, residence: None, may_interrupt: false };
        Box::pin(self.find(&asker, need)).await.ok()
    }

    /// Finds room, parking others where that is allowed now. A request that fits does not wait for another's parking.
    pub(super) async fn find(
        self: &Arc<Self>,
        asker: &Asker<'_>,
        need: Need,
    ) -> Result<Reservation, Shortage> {
        for _ in 0..MEASUREMENTS {
            let supply = self.measure(asker, need).await?;
            let has_idle = || self.others(asker).iter().any(|other| self.is_idle(other));
            let found = self
                .take_at_once(need, &supply)
                .or_else(|| if has_idle() { None } else { self.take_soon(need, &supply) });
            if let Some(reservation) = found {
                return Ok(reservation);
            }
            // Otherwise a request was sent meanwhile, which may have been counted twice.
            if self.reservations.mark() == supply.mark {
                break;
            }
        }
        self.make(asker, need).await
    }

    pub(super) async fn make(
        self: &Arc<Self>,
        asker: &Asker<'_>,
        need: Need,
    ) -> Result<Reservation, Shortage> {
        let _choosing = self.choosing.lock().await;
        loop {
            // Tensors come and go while the worker reports, so those that could move are counted before and after.
            let movable_before = self.movable_bytes(asker);
            let supply = self.measure(asker, need).await?;
            if let Some(reservation) = self.take_at_once(need, &supply) {
                return Ok(reservation);
            }
            let reserved = self.reservations.since(supply.mark);
            let arriving = self.reservations.arriving();
            let missing = need.total().saturating_sub(supply.soon.saturating_sub(reserved));
            let others = self.others(asker);
            let held_by_tensors = need.total().saturating_sub(supply.eventually + arriving);
            let on_device = |other: &Residence| other.holdings.device_bytes();
            if let Some(victim) = self.choose(asker, &others, on_device, missing, held_by_tensors > 0) {
                self.park(asker, &victim).await;
            } else if let Some(reservation) = self.take_soon(need, &supply) {
                return Ok(reservation);
            } else if need.total().saturating_add(supply.spared) <= supply.eventually + arriving {
                return Err(Shortage::OfScratch);
            } else if !end_lapsed_for(&asker.user.book, asker.scheduler, missing).await {
                let movable = movable_before.max(self.movable_bytes(asker));
                return Err(self.shortage(&others, movable, held_by_tensors));
            }
        }
    }

    fn take_at_once(&self, need: Need, supply: &Supply) -> Option<Reservation> {
        let for_rounding = need.total() / ROUNDING_SHARE;
        self.reservations.try_reserve(need.total(), supply.at_once.saturating_sub(for_rounding), supply.mark)
    }

    fn take_soon(&self, need: Need, supply: &Supply) -> Option<Reservation> {
        self.reservations.try_reserve(need.total(), supply.soon, supply.mark)
    }

    async fn measure(&self, asker: &Asker<'_>, need: Need) -> Result<Supply, Shortage> {
        let mark = self.reservations.mark();
        let report = asker.scheduler.report().await.map_err(|_| Shortage::ForGood(None))?;
        let passing = passing_bytes(&report);
        let held = asker.user.memory().saturating_sub(passing);
        let wanted = [need.tensors, need.scratch, need.uncharged].into_iter().fold(held, u64::saturating_add);
        if asker.user.memory_quota().is_some_and(|quota| wanted > quota) {
            return Err(Shortage::Quota(None));
        }
        let own_bytes = asker.residence.map_or(0, |own| own.holdings.device_bytes());
        if need.total().saturating_add(own_bytes) > asker.scheduler.total_bytes() {
            return Err(Shortage::ForGood(None));
        }
        let free = report.memory.free;
        let own_scratch = asker.residence.map_or(0, |own| own.long_scratch.used());
        let lasting = self.long_scratch.used().saturating_sub(own_scratch);
        let eventually = free + passing;
        let claimed = if need.is_long && need.scratch > 0 { self.claimed_before(asker) } else { 0 };
        let spared =
            if need.parked > 0 { self.scratch_in_turn(asker).saturating_sub(need.scratch) } else { 0 };
        let soon =
            (free + passing.saturating_sub(lasting)).min(eventually.saturating_sub(claimed.max(spared)));
        // Evicting a plan frees none of the scratch that a run is using.
        let at_once = soon.min(free + report.cache.evictable_bytes);
        // The worker does not wait for a long run, and that of a cancelled command holds memory which the front has let go.
        let soon = if report.has_long_runs && own_scratch == 0 { at_once } else { soon };
        Ok(Supply { mark, at_once, soon, eventually, spared })
    }

    pub(super) fn residences(&self) -> Vec<Arc<Residence>> {
        self.residences.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn others(&self, asker: &Asker) -> Vec<Arc<Residence>> {
        let mut others = self.residences();
        let is_asker = |other: &Arc<Residence>| asker.residence.is_some_and(|own| Arc::ptr_eq(own, other));
        others.retain(|other| !is_asker(other) && other.holdings.device_bytes() > 0);
        others
    }

    /// Counts the tensors of other leases that could be parked, now or once their commands have ended.
    fn movable_bytes(&self, asker: &Asker) -> u64 {
        let own = asker.residence.map_or(0, |own| own.being_made.used());
        let being_made = self.being_made.used().saturating_sub(own);
        let movable = self.others(asker).into_iter().filter(|other| lasting_obstacle(other).is_none());
        being_made + movable.map(|other| other.holdings.device_bytes()).sum::<u64>()
    }

    pub(super) fn is_idle(&self, residence: &Residence) -> bool {
        residence.unused_for() >= self.limits.park_after + residence.moving_time()
            && residence.try_close_gate().is_some()
    }

    /// Picks the next lease to park. It picks none unless all that may go now would free the `missing` bytes.
    pub(super) fn choose(
        &self,
        asker: &Asker,
        others: &[Arc<Residence>],
        bytes_of: fn(&Residence) -> u64,
        missing: u64,
        tensors_must_move: bool,
    ) -> Option<Arc<Residence>> {
        let rank = |residence: &Residence| {
            let seniority = residence.history.lock().place.seniority();
            (seniority.map(Reverse), residence.holdings.device_bytes(), Reverse(residence.number))
        };
        let must_yield = |other: &Residence| {
            asker.residence.is_some_and(|own| rank(own) > rank(other))
                && other.is_waiting()
                && other.try_close_gate().is_some()
        };
        let has_had_its_turn = |other: &Residence| {
            let stay = self.limits.memory_wait + STAY_PER_MOVE * other.moving_time();
            asker.may_interrupt && other.history.lock().turn_began.is_none_or(|since| since.elapsed() >= stay)
        };
        let mut candidates = Vec::new();
        for other in others.iter().filter(|other| other.obstacle().is_none()) {
            let bytes = bytes_of(other);
            if self.is_idle(other) {
                candidates.push(((2, other.unused_for().as_millis() as u64), other));
            } else if tensors_must_move && must_yield(other) {
                candidates.push(((1, bytes), other));
            } else if missing > 0 && has_had_its_turn(other) {
                candidates.push(((0, bytes), other));
            }
        }
        let movable: u64 = candidates.iter().map(|(_, other)| bytes_of(other)).sum();
        let first = candidates.into_iter().max_by_key(|(priority, _)| *priority)?.1;
        (movable.min(self.store.capacity()) >= missing.max(1)).then(|| first.clone())
    }

    pub(super) async fn park(&self, asker: &Asker<'_>, victim: &Arc<Residence>) {
        let has_work = !self.is_idle(victim);
        let gate = match victim.try_close_gate() {
            Some(gate) => gate,
            None if !asker.may_interrupt => return,
            None => match timeout(TIME_TO_INTERRUPT, victim.close_gate()).await {
                Ok(gate) => gate,
                Err(_) => {
                    let cause = Reason::QueueFull.error("a command of theirs does not end");
                    victim.history.lock().obstacle = Some((Instant::now(), cause));
                    return;
                }
            },
        };
        if let Some(winner) = asker.residence.filter(|_| has_work) {
            let mut history = victim.history.lock();
            history.gave_way_to = Arc::downgrade(winner);
            history.place.cut_short();
        }
        // A failure is noted in the lease, and the next choice passes it over.
        drop(victim.park(gate, Purpose::ShortStay).await);
        if asker.residence.is_none() || !Arc::ptr_eq(&victim.scheduler, asker.scheduler) {
            drop(victim.trim().wait().await);
        }
    }

    fn shortage(&self, others: &[Arc<Residence>], movable: u64, missing: u64) -> Shortage {
        if movable.min(self.store.capacity()) >= missing {
            return Shortage::ForNow;
        }
        let obstacle =
            others.iter().find_map(|other| lasting_obstacle(other)).map(|cause| cause.message().to_owned());
        let too_small = "the server's --park-memory is too small for them, and it has no --state";
        let cause = obstacle.or_else(|| (movable >= missing).then(|| too_small.to_owned()));
        Shortage::ForGood(cause.map(|cause| format!("Other leases could not be parked, since {cause}")))
    }
}

/// Returns the memory of runs and cached plans, which the worker gets back without help.
pub(super) fn passing_bytes(report: &Report) -> u64 {
    let served_plans = report.cache.bytes - report.cache.evictable_bytes;
    report.bytes_in_use.saturating_sub(report.tensor_bytes + served_plans)
}

/// A command that has not ended yet is no reason to give up.
pub(super) fn lasting_obstacle(residence: &Residence) -> Option<Error> {
    residence.obstacle().filter(|cause| cause.reason() != Reason::QueueFull)
}

impl Drop for Listing {
    fn drop(&mut self) {
        for list in [&self.room.residences, &self.siblings.residences] {
            list.lock().retain(|listed| !listed.ptr_eq(&self.residence));
        }
        self.room.count.fetch_sub(1, SeqCst);
    }
}

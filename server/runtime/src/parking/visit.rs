//! One command's use of the device. It begins once the command's tensors are there, and there is room for its results.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use foldhash::HashSet;
use humantime::format_duration;
use parking_lot::Mutex;
use telegpu_graph::{Error, Reason, Result, Size};
use tokio::sync::OwnedRwLockReadGuard;
use tokio::time::timeout;

use super::line::Claim;
use super::parked::Parked;
use super::reservations::Reservation;
use super::residence::Residence;
use super::room::{Asker, Need, Room, Shortage};
use crate::scheduler::{DeviceTensor, make_room_in_quota};
use crate::users::Share;

/// How often a command that waits for memory looks again.
const POLL_PERIOD: Duration = Duration::from_millis(50);
/// After a command has waited in vain, those that follow within this time do not wait again, or each of a long queue would.
const DISCOURAGED: Duration = Duration::from_secs(1);

/// The groups of tensors that a command uses.
pub type Used<'a> = [&'a [Arc<DeviceTensor>]];

pub struct Visit {
    residence: Arc<Residence>,
    room: Arc<Room>,
    /// Whether a failure would cost values, since the command overwrites them.
    has_stake: bool,
    has_warned: AtomicBool,
    inside: Mutex<Inside>,
}

#[derive(Default)]
struct Inside {
    gate: Option<OwnedRwLockReadGuard<()>>,
    reservation: Option<Reservation>,
    long_scratch: Option<[Share; 2]>,
    /// These outlast `leave`, since a command that has failed frees its results only afterwards.
    _being_made: Option<[Share; 2]>,
    need: Need,
}

enum Attempt {
    Ended(Result<()>),
    /// Something has changed, so the next attempt follows at once.
    Again,
    Later,
}

/// Shows a lease as waiting for memory until it is dropped.
struct Waiting<'a>(&'a Residence);

impl Visit {
    pub fn new(residence: Arc<Residence>, room: Arc<Room>, overwrites: bool) -> Self {
        Self { residence, room, has_stake: overwrites, has_warned: false.into(), inside: Mutex::default() }
    }

    /// Waits until the tensors are on the device, and `need` has been looked for. If there can be no room for that,
    /// it succeeds all the same, and the worker gives the error. `unbroken` is held while this must not be dropped.
    pub async fn enter(&self, used: &Used<'_>, need: Need, unbroken: &tokio::sync::Mutex<()>) -> Result<()> {
        if need.tensors > 0 && !self.has_stake {
            self.residence.check_growth(need.tensors)?;
        }
        let earlier = std::mem::take(&mut *self.inside.lock()).gate;
        let gate = match earlier {
            Some(gate) => gate,
            None => self.residence.gate.clone().read_owned().await,
        };
        let is_listed = u64::from(self.residence.number > 0);
        let in_quota = self.residence.reserve_in_quota(need);
        let may_need_own_room = need.total() > 0
            && (self.residence.is_too_large() || self.residence.may_need_siblings_room(need));
        if self.to_restore(used, need).is_empty()
            && !may_need_own_room
            && !self.room.may_be_short(&self.residence.scheduler, need, is_listed)
        {
            let reservation =
                (need.total() > 0).then(|| self.room.reservations.reserve(need.total()).with_quota(in_quota));
            self.go_inside(gate, reservation, need);
            return Ok(());
        }
        // While it waits, the lease may itself be parked. Otherwise leases could all wait for each other.
        drop((gate, in_quota));
        Box::pin(self.wait_and_enter(used, need, unbroken)).await
    }

    fn go_inside(&self, gate: OwnedRwLockReadGuard<()>, reservation: Option<Reservation>, need: Need) {
        let totals = [&self.room.long_scratch, &self.residence.long_scratch];
        let long_scratch =
            (need.is_long && need.scratch > 0).then(|| totals.map(|total| total.count(need.scratch)));
        let totals = [&self.room.being_made, &self.residence.being_made];
        let being_made = (need.tensors > 0).then(|| totals.map(|total| total.count(need.tensors)));
        *self.inside.lock() =
            Inside { gate: Some(gate), reservation, long_scratch, _being_made: being_made, need };
    }

    /// Enters again after [`leave`](Self::leave), with the same need.
    pub async fn come_back(&self, used: &Used<'_>, unbroken: &tokio::sync::Mutex<()>) -> Result<()> {
        let need = self.inside.lock().need;
        self.enter(used, need, unbroken).await
    }

    pub fn leave(&self) {
        let mut inside = self.inside.lock();
        inside.gate = None;
        inside.reservation = None;
        if inside.long_scratch.take().is_some() {
            self.room.reservations.changed.notify_waiters();
        }
    }

    /// Says that the worker now knows of all that the command allocates.
    pub fn note_sent(&self) {
        self.inside.lock().reservation = None;
    }

    /// Adds to the worker's refusal why no room could be made.
    pub fn explain(&self, error: Error) -> Error {
        let is_lacking =
            |cause: &Error| cause.reason() == error.reason() && !error.message().contains(cause.message());
        match self.recent_shortage().filter(is_lacking) {
            Some(cause) => error.followed_by(cause.message()),
            None => error,
        }
    }

    fn recent_shortage(&self) -> Option<Error> {
        let history = self.residence.history.lock();
        history
            .shortage
            .as_ref()
            .filter(|(when, _)| when.elapsed() < DISCOURAGED)
            .map(|(_, cause)| cause.clone())
    }

    fn to_restore(&self, used: &Used, need: Need) -> Vec<(Arc<DeviceTensor>, Arc<Parked>)> {
        if !self.residence.holdings.has_absent_tensors() {
            return Vec::new();
        }
        // With all tensors back, the worker refuses what it would refuse a lease that had never been parked.
        let all =
            if self.residence.may_outgrow(need.tensors) { self.residence.tensors() } else { Vec::new() };
        let mut seen = HashSet::default();
        let distinct = used.iter().copied().flatten().chain(&all).filter(|tensor| seen.insert(tensor.id));
        distinct.filter_map(|tensor| Some((tensor.clone(), tensor.parked()?))).collect()
    }

    async fn wait_and_enter(
        &self,
        used: &Used<'_>,
        need: Need,
        unbroken: &tokio::sync::Mutex<()>,
    ) -> Result<()> {
        let residence = &*self.residence;
        let start = Instant::now();
        let _entrance = residence.entrance.lock().await;
        let mut waiting = None;
        loop {
            residence.note_use();
            let changed = self.room.reservations.changed.notified();
            match self.try_to_enter(used, need, start.elapsed(), waiting.is_some(), unbroken).await {
                Attempt::Ended(outcome) => return outcome,
                Attempt::Again => continue,
                Attempt::Later => {}
            }
            waiting.get_or_insert_with(|| Waiting::begin(residence));
            drop(timeout(POLL_PERIOD, changed).await);
        }
    }

    async fn try_to_enter(
        &self,
        used: &Used<'_>,
        need: Need,
        waited: Duration,
        has_tried: bool,
        unbroken: &tokio::sync::Mutex<()>,
    ) -> Attempt {
        let with_parked = need.with_parked(&self.to_restore(used, need));
        let was_dormant = with_parked.uncharged > 0;
        let mut found = self.look_for_room(with_parked, waited, has_tried).await;
        let lacks_quota = matches!(found, Err(Shortage::Quota(_)));
        let is_short_for_good = matches!(found, Err(Shortage::Quota(_) | Shortage::ForGood(_)));
        if is_short_for_good && self.residence.displace_itself().await {
            return Attempt::Again;
        }
        // The worker refuses such a command only once its tensors are back, and those must not take what others count on.
        let is_hopeless = is_short_for_good && !self.could_ever_fit(with_parked);
        let wanted = if is_hopeless { Need { tensors: 0, scratch: 0, ..with_parked } } else { with_parked };
        if is_hopeless && wanted.parked > 0 {
            found = self.look_for_room(wanted, waited, has_tried).await;
        }
        let earlier_claim = self.residence.history.lock().place.claim;
        self.residence.history.lock().place.set_claim(match found {
            Err(Shortage::OfScratch) => Some(Claim::Scratch(wanted.total())),
            Err(Shortage::ForNow) => Some(Claim::Turn),
            _ => None,
        });
        let spares_values = self.has_stake && with_parked.parked > 0 && (was_dormant || !lacks_quota);
        match &found {
            Err(_) if spares_values && self.could_ever_fit(with_parked) => return Attempt::Later,
            Err(Shortage::ForNow | Shortage::OfScratch) => return self.wait_for_others(with_parked, waited),
            Err(Shortage::ForGood(Some(words))) => self.note_shortage(Reason::OutOfMemory, words),
            Err(Shortage::Quota(Some(words))) => self.note_shortage(Reason::QuotaExceeded, words),
            _ => {}
        }
        let gate = self.residence.gate.clone().read_owned().await;
        let parked = self.to_restore(used, need);
        if need.with_parked(&parked).parked > with_parked.parked {
            return Attempt::Again;
        }
        match self.restore(&parked, found.as_mut().ok(), unbroken).await {
            Err(cause) if matches!(cause.reason(), Reason::OutOfMemory | Reason::QuotaExceeded) => {
                // Another process may have taken the room since it was found.
                let may_pass = found.is_ok() && waited < self.room.limits.memory_wait;
                drop((gate, found));
                self.after_refusal(cause, with_parked, may_pass).await
            }
            outcome => {
                // A refused command holds no scratch, so nobody must wait for that.
                let need = if is_hopeless { Need::default() } else { need };
                if found.is_ok() {
                    self.note_admission(need, earlier_claim.map(|(since, _)| since));
                }
                self.go_inside(gate, found.ok(), need);
                Attempt::Ended(outcome)
            }
        }
    }

    fn note_admission(&self, need: Need, in_line_since: Option<Instant>) {
        let mut history = self.residence.history.lock();
        // A command that needs no parked tensor may get in while its lease still makes way for another.
        let makes_way = history.gave_way_to.strong_count() > 0;
        if !makes_way
            && in_line_since.is_some_and(|since| history.place.admit(since, self.room.limits.memory_wait))
        {
            history.begin_turn();
        }
        history.turn_scratch = history.turn_scratch.max(need.scratch);
    }

    /// Decides what to do once the worker has had no room for the parked tensors.
    async fn after_refusal(&self, cause: Error, need: Need, may_pass: bool) -> Attempt {
        let residence = &self.residence;
        if residence.displace_itself().await {
            return Attempt::Again;
        }
        // A quota can be raised while a write waits, but a device grows only through a restart, which would cancel it.
        let device_bytes = residence.scheduler.total_bytes();
        if need.parked > device_bytes {
            let remedy = match self.has_stake {
                true => "what it would have written now holds this error. Use fewer tensors in one command",
                false => "use fewer tensors in one command",
            };
            return Attempt::Ended(Err(Reason::OutOfMemory.error(format!(
                "the command's tensors take {} together, and the device now has {} in all; {remedy}",
                Size(need.parked),
                Size(device_bytes)
            ))));
        }
        if self.has_stake && !self.has_warned.swap(true, Relaxed) {
            let user = &residence.user.name;
            tracing::warn!(
                user,
                lease = residence.number,
                "a write waits, so as not to lose its tensor: {cause}"
            );
        }
        if self.has_stake || may_pass { Attempt::Later } else { Attempt::Ended(Err(cause)) }
    }

    async fn look_for_room(
        &self,
        need: Need,
        waited: Duration,
        has_tried: bool,
    ) -> Result<Reservation, Shortage> {
        let Residence { user, scheduler, history, .. } = &*self.residence;
        let has_waited_long = waited >= self.room.limits.memory_wait;
        // Taking back the room piece by piece would only have the other lease park this one again.
        let winner = history.lock().gave_way_to.upgrade().filter(|_| need.parked > 0 && !has_waited_long);
        let wants_the_room = |winner: Arc<Residence>| {
            let is_entering = winner.entrance.try_lock().is_err();
            is_entering || (winner.holdings.device_bytes() > 0 && !self.room.is_idle(&winner))
        };
        if winner.is_some_and(wants_the_room) || self.room.is_anothers_turn_due(&self.residence) {
            return Err(Shortage::ForNow);
        }
        if need.parked > 0 || has_waited_long {
            history.lock().gave_way_to = Default::default();
        }
        let is_due =
            history.lock().place.time_in_line().is_some_and(|time| time >= self.room.limits.memory_wait);
        let may_interrupt = (has_waited_long || is_due) && !self.residence.is_newcomer();
        let asker = Asker { user, scheduler, residence: Some(&self.residence), may_interrupt };
        let in_quota = self.room.find_in_quota(&asker, &self.residence, need).await?;
        let on_device =
            if has_tried { self.room.make(&asker, need).await } else { self.room.find(&asker, need).await };
        on_device.map(|reservation| reservation.with_quota(in_quota))
    }

    /// A newcomer that gives up does not ask the worker, which might give it memory that another request counts on.
    fn wait_for_others(&self, need: Need, waited: Duration) -> Attempt {
        let limit = self.room.limits.memory_wait;
        if !self.residence.is_newcomer() || (waited < limit && self.recent_shortage().is_none()) {
            return Attempt::Later;
        }
        let words = format!(
            "Other leases hold the rest, and stayed busy for {} (--memory-wait); `telegpu top` shows them",
            format_duration(limit)
        );
        self.note_shortage(Reason::OutOfMemory, &words);
        let problem =
            format!("the command needs {}, which the device does not have free", Size(need.total()));
        Attempt::Ended(Err(Reason::OutOfMemory.error(problem).followed_by(words)))
    }

    fn note_shortage(&self, reason: Reason, words: &str) {
        self.residence.history.lock().shortage = Some((Instant::now(), reason.error(words)));
    }

    fn could_ever_fit(&self, need: Need) -> bool {
        let residence = &self.residence;
        residence.scheduler.link.loss().is_none()
            && need.total().saturating_add(residence.holdings.device_bytes()) <= residence.largest_size()
    }

    async fn restore(
        &self,
        parked: &[(Arc<DeviceTensor>, Arc<Parked>)],
        mut reservation: Option<&mut Reservation>,
        unbroken: &tokio::sync::Mutex<()>,
    ) -> Result<()> {
        if parked.is_empty() {
            return Ok(());
        }
        let Residence { user, scheduler, store, .. } = &*self.residence;
        make_room_in_quota(user, Need::default().with_parked(parked).uncharged, Some(&scheduler.link)).await;
        let _unbroken = unbroken.lock().await;
        let note_allocated = |bytes| reservation.iter_mut().for_each(|own| own.note_allocated(bytes));
        store.restore(parked, note_allocated).await?;
        self.residence.history.lock().begin_turn();
        reservation.into_iter().for_each(Reservation::note_arrived);
        Ok(())
    }
}

impl Need {
    fn with_parked(self, parked: &[(Arc<DeviceTensor>, Arc<Parked>)]) -> Self {
        let tensors = || parked.iter().map(|(tensor, _)| tensor);
        let uncharged = tensors().filter(|tensor| !tensor.is_charged_while_parked());
        Self {
            parked: tensors().map(|tensor| tensor.spec.bytes()).sum(),
            uncharged: uncharged.map(|tensor| tensor.spec.bytes()).sum(),
            ..self
        }
    }
}

impl<'a> Waiting<'a> {
    fn begin(residence: &'a Residence) -> Self {
        tracing::debug!(user = residence.user.name, lease = residence.number, "a lease waits for memory");
        residence.history.lock().is_waiting = true;
        Self(residence)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let mut history = self.0.history.lock();
        history.is_waiting = false;
        history.place.set_claim(None);
    }
}

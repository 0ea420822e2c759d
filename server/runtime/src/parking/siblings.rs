//! Lets the leases of one user take turns at a quota that they do not fit together.
//!
//! A dormant lease does not count against the quota, so its user may have filled that by the time it wakes. The quota may
//! also be lowered. None of the leases is at fault then, and a refusal could cost any of them a tensor. They give way to each
//! other by the rules of a `room`.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};

use super::reservations::Reservation;
use super::residence::Residence;
use super::room::{Asker, Need, ROUNDING_SHARE, Room, Shortage, lasting_obstacle, passing_bytes};

impl Residence {
    /// Returns the user's leases, this one among them.
    fn with_siblings(&self) -> Vec<Arc<Residence>> {
        self.siblings.residences.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Reserves without a check. This must come before `may_need_siblings_room`, or a lease that wakes just then could miss it.
    pub(super) fn reserve_in_quota(&self, need: Need) -> Option<Reservation> {
        let is_counted = need.total() > 0 && self.user.memory_quota().is_some();
        is_counted.then(|| self.siblings.reservations.reserve(need.total()))
    }

    /// Returns whether the lease takes turns at the quota, and may have to for this need.
    pub(super) fn may_need_siblings_room(&self, need: Need) -> bool {
        let user = &self.user;
        let Some(quota) = user.memory_quota() else { return false };
        let takes_turns = self.takes_turns_at_quota.load(SeqCst) || self.has_lower_quota();
        let promised = user.promised_bytes.load(SeqCst).saturating_add(need.scratch);
        takes_turns
            && promised.max(user.memory().saturating_add(need.total())) > quota - quota / ROUNDING_SHARE
    }

    /// Lets the user's leases take turns from now on. They go on doing so once their tensors fit, since their temporaries may not.
    fn note_return(&self) {
        for lease in self.with_siblings().iter().filter(|lease| lease.size() > 0) {
            lease.takes_turns_at_quota.store(true, SeqCst);
            lease.note_work();
        }
    }

    /// Returns the part of the quota that setting the lease aside would free.
    fn charged_bytes(&self) -> u64 {
        let parked = self.tensors().into_iter().filter(|tensor| tensor.is_charged_while_parked());
        let parked_bytes: u64 = parked.map(|tensor| tensor.spec.bytes()).sum();
        self.holdings.device_bytes() + self.long_scratch.used() + parked_bytes
    }
}

impl Room {
    /// Reserves a part of the quota, and sets the user's other leases aside for it where that is allowed now.
    pub(super) async fn find_in_quota(
        &self,
        asker: &Asker<'_>,
        own: &Arc<Residence>,
        need: Need,
    ) -> Result<Option<Reservation>, Shortage> {
        let user = asker.user;
        if need.uncharged > 0 && user.memory_quota().is_some() {
            own.note_return();
        }
        let unchecked = own.reserve_in_quota(need);
        let Some(quota) = user.memory_quota().filter(|_| own.may_need_siblings_room(need)) else {
            return Ok(unchecked);
        };
        drop(unchecked);
        let reservations = &own.siblings.reservations;
        // Tensors lose their charge while they come back, so the reservation stands for those too.
        let charged = need.parked - need.uncharged;
        loop {
            let mark = reservations.mark();
            let held = held_in_quota(own).await?.saturating_sub(charged);
            if let Some(reservation) =
                reservations.try_reserve(need.total(), quota.saturating_sub(held), mark)
            {
                return Ok(Some(reservation));
            }
            let missing = held.saturating_add(need.total()).saturating_sub(quota);
            if missing == 0 {
                return Err(Shortage::ForNow);
            }
            let mut siblings = own.with_siblings();
            siblings.retain(|other| !Arc::ptr_eq(other, own) && other.charged_bytes() > 0);
            let obstacle = siblings.iter().find_map(|other| lasting_obstacle(other));
            siblings.retain(|other| lasting_obstacle(other).is_none());
            let movable: u64 = siblings.iter().map(|other| other.charged_bytes()).sum();
            // The worker counts a sibling's tensors from before they have arrived, and only then can they be moved.
            let fits_alone = own.charged_bytes().saturating_add(need.total() - charged) <= quota;
            if movable < missing && fits_alone && reservations.since(mark) > 0 {
                return Err(Shortage::ForNow);
            }
            if movable < missing {
                let words = obstacle
                    .map(|cause| format!("Your other leases could not be parked, since {}", cause.message()));
                // This count may be too high, so the worker's decides, unless the lease can make room by itself.
                let is_certain = words.is_some() || own.is_too_large();
                return if is_certain { Err(Shortage::Quota(words)) } else { Ok(own.reserve_in_quota(need)) };
            }
            let victim = self.choose(asker, &siblings, Residence::charged_bytes, missing, true);
            let victim = victim.ok_or(Shortage::ForNow)?;
            self.park(asker, &victim).await;
            if !victim.waive_charges() {
                return Err(Shortage::ForNow);
            }
        }
    }
}

/// Returns what counts against the quota, less what the worker would free by itself.
async fn held_in_quota(own: &Arc<Residence>) -> Result<u64, Shortage> {
    let report = own.scheduler.report().await.map_err(|_| Shortage::ForGood(None))?;
    // The report has the plans of other users too, so this alone could be too little.
    let by_worker = own.user.memory().saturating_sub(passing_bytes(&report));
    let leases = own.with_siblings();
    let tensors: u64 = leases.iter().map(|lease| lease.holdings.device_bytes()).sum();
    let others = leases.iter().filter(|other| !Arc::ptr_eq(other, own));
    let long_scratch: u64 = others.map(|other| other.long_scratch.used()).sum();
    Ok(by_worker.max(tensors + own.user.charged_while_parked()) + long_scratch)
}

//! Lets the leases of one user take turns at a quota that they do not fit together.
//!
//! A dormant lease does not count against the quota, so its user may have filled that by the time it wakes. None of the
//! leases is at fault then, and a refusal could cost any of them a tensor. They give way to each other by the rules of a `room`.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::reservations::{Reservation, Reservations};
use super::residence::Residence;
use super::room::{Asker, Need, Room, Shortage, lasting_obstacle, passing_bytes};

/// The leases of one user that are awake, on all devices.
#[derive(Default)]
pub struct Siblings {
    pub(super) residences: Mutex<Vec<Weak<Residence>>>,
    /// The parts of the quota that have been promised to requests.
    reservations: Arc<Reservations>,
}

impl Residence {
    /// Returns the user's leases, this one among them.
    fn with_siblings(&self) -> Vec<Arc<Residence>> {
        self.user.siblings.residences.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns whether the user's leases hold more than the quota, which they can only by leaving parked tensors uncounted.
    pub(super) fn is_user_overcommitted(&self) -> bool {
        let user = &self.user;
        let Some(quota) = user.memory_quota().filter(|&quota| user.promised_bytes.load(Relaxed) > quota)
        else {
            return false;
        };
        let leases = self.with_siblings();
        let size: u64 = leases.iter().map(|lease| lease.size()).sum();
        let parked: u64 = leases.iter().map(|lease| lease.holdings.parked_bytes()).sum();
        size > quota && parked > user.charged_while_parked()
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
    /// It gives `None` if the leases do not have to take turns.
    pub(super) async fn find_in_quota(
        &self,
        asker: &Asker<'_>,
        own: &Arc<Residence>,
        need: Need,
    ) -> Result<Option<Reservation>, Shortage> {
        let user = asker.user;
        let Some(quota) = user.memory_quota() else { return Ok(None) };
        let returns_past_quota = need.uncharged > 0 || (need.parked > 0 && user.memory() > quota);
        if !returns_past_quota && !own.is_user_overcommitted() {
            return Ok(None);
        }
        let reservations = &user.siblings.reservations;
        loop {
            let mark = reservations.mark();
            // Tensors lose their charge while they come back, so the reservation stands for those too.
            let held = held_in_quota(own).await?.saturating_sub(need.parked - need.uncharged);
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
            siblings.retain(|other| {
                !Arc::ptr_eq(other, own) && lasting_obstacle(other).is_none() && other.charged_bytes() > 0
            });
            let movable: u64 = siblings.iter().map(|other| other.charged_bytes()).sum();
            if own.is_newcomer() || movable < missing {
                return Err(Shortage::Quota);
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

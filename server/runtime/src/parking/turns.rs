//! Keeps the order among leases that wait for a device's memory, so that none of them starves.

use std::sync::Arc;
use std::time::Instant;

use super::line::Claim;
use super::residence::Residence;
use super::room::{Asker, Room};

impl Room {
    /// Lists the claims that are older than the lease's own, or all if it has none.
    fn earlier_claims(&self, own: Option<&Arc<Residence>>) -> impl Iterator<Item = (Instant, Claim)> {
        let own = own.and_then(|own| own.history.lock().place.claim);
        let claims = self.residences().into_iter().filter_map(|other| other.history.lock().place.claim);
        claims.filter(move |(since, _)| own.is_none_or(|(own_since, _)| *since < own_since))
    }

    /// Returns the largest need of those who have waited longer for scratch. A long run must leave them that much, or
    /// a lease that launches one after another would keep them out.
    pub(super) fn claimed_before(&self, asker: &Asker) -> u64 {
        let bytes = |(_, claim)| if let Claim::Scratch(bytes) = claim { bytes } else { 0 };
        self.earlier_claims(asker.residence).map(bytes).max().unwrap_or(0)
    }

    /// Returns whether a lease that waits for its turn must let one go first that has waited longer. It need not while
    /// some lease cannot be parked, since that may keep the first waiting for long.
    pub(super) fn is_anothers_turn_due(&self, own: &Arc<Residence>) -> bool {
        let is_in_line = own.history.lock().place.time_in_line().is_some();
        let is_due = |(since, claim): (Instant, Claim)| {
            claim == Claim::Turn && since.elapsed() >= self.limits.memory_wait
        };
        is_in_line
            && self.earlier_claims(Some(own)).any(is_due)
            && self.residences().iter().all(|other| other.obstacle().is_none())
    }

    /// Returns the most scratch that another lease needs in its turn. That memory is free between its runs, and if returning
    /// tensors took it, the turn would end after one run.
    pub(super) fn scratch_in_turn(&self, asker: &Asker) -> u64 {
        let scratch_of = |other: &Arc<Residence>| {
            let history = other.history.lock();
            let is_its_turn =
                history.turn_began.is_some_and(|since| since.elapsed() < self.limits.memory_wait);
            if is_its_turn && !history.is_waiting { history.turn_scratch } else { 0 }
        };
        self.others(asker).iter().filter(|other| !self.is_idle(other)).map(scratch_of).max().unwrap_or(0)
    }
}

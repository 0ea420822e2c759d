//! Remembers which plans a worker has, or is making.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use telegpu_ipc::messages::{PlanId, PlanSummary};
use tokio::sync::OnceCell;

pub struct KnownPlan {
    pub summary: PlanSummary,
    /// A run holds this while it sends its segments. A second one beside it would need scratch of its own.
    pub open_run: tokio::sync::Mutex<()>,
}

/// Each cell gets its plan once that has been made. The worker says when a plan has gone, or could not be made.
#[derive(Default)]
pub struct KnownPlans(Mutex<HashMap<PlanId, Arc<OnceCell<Arc<KnownPlan>>>>>);

impl KnownPlans {
    pub fn get(&self, id: PlanId) -> Option<Arc<KnownPlan>> {
        self.0.lock().get(&id)?.get().cloned()
    }

    pub fn entry(&self, id: PlanId) -> Arc<OnceCell<Arc<KnownPlan>>> {
        self.0.lock().entry(id).or_default().clone()
    }

    pub(super) fn forget(&self, ids: &[PlanId]) {
        let mut plans = self.0.lock();
        ids.iter().for_each(|id| drop(plans.remove(id)));
    }
}

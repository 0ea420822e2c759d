//! A launch that the worker keeps ready, so that running it again takes only its id.

use std::sync::{Arc, OnceLock};

use parking_lot::Once;
use telegpu_ipc::messages::{LaunchDef, LaunchId, PlanId, ToWorker};

use crate::supervisor::{KnownPlan, Link};

/// The front's handle to a launch that the worker keeps defined until this is dropped. It holds no tensor and
/// no graph, so it keeps neither from being freed.
pub struct PreparedLaunch {
    id: LaunchId,
    link: Arc<Link>,
    definition: Once,
    plan_id: OnceLock<PlanId>,
}

impl PreparedLaunch {
    pub(super) fn new(id: LaunchId, link: Arc<Link>) -> Self {
        Self { id, link, definition: Once::new(), plan_id: OnceLock::new() }
    }

    /// Queues the definition for the worker, once. The caller must then send a request that names the launch,
    /// which flushes it.
    pub(super) fn define(&self, definition: impl FnOnce() -> LaunchDef) -> LaunchId {
        self.definition
            .call_once(|| self.link.tell_later(&ToWorker::DefineLaunch(self.id, Box::new(definition()))));
        self.id
    }

    pub(super) fn plan_id(&self, compute: impl FnOnce() -> PlanId) -> PlanId {
        *self.plan_id.get_or_init(compute)
    }

    /// Returns the launch's plan, if the worker still has it.
    pub fn plan(&self) -> Option<Arc<KnownPlan>> {
        self.link.plans.get(*self.plan_id.get()?)
    }

    /// Returns the id by which the worker knows the launch, or `None` if it has not been defined yet.
    pub fn id(&self) -> Option<LaunchId> {
        self.definition.state().done().then_some(self.id)
    }
}

impl Drop for PreparedLaunch {
    fn drop(&mut self) {
        if let Some(id) = self.id() {
            self.link.tell_later(&ToWorker::ForgetLaunch(id));
        }
    }
}

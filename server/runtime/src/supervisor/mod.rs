//! Starts a worker for each device, watches it, and replaces it.

mod device;
mod link;
mod plans;
mod process;
mod self_check;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::join_all;
use telegpu_graph::{Reason, Result, refuse};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use device::{Device, Recipe, Worker};
pub use link::{Completion, Held, Link, Listener, wait_for_all};
pub use plans::KnownPlan;

use crate::scheduler::Scheduler;

pub struct Supervisor {
    devices: Arc<[Arc<Device>]>,
    /// The devices that did not work when the server started, with the cause.
    pub left_out: BTreeMap<u32, String>,
    pub draining: CancellationToken,
    stopping: CancellationToken,
    watchers: TaskTracker,
}

impl Supervisor {
    /// Starts a worker for each recipe. It also returns, for each device that does not work, what went wrong.
    pub async fn start(recipes: Vec<Recipe>) -> (Self, BTreeMap<u32, String>) {
        let stopping = CancellationToken::new();
        let watchers = TaskTracker::new();
        let starts = recipes.into_iter().map(async |recipe| {
            let index = recipe.settings.device;
            let started = Device::start(recipe, stopping.clone()).await;
            let (device, watcher) = started.map_err(|error| (index, error.to_string()))?;
            watchers.spawn(watcher);
            Ok(device)
        });
        let started = join_all(starts).await;
        let devices = started.iter().flatten().cloned().collect();
        let failures = started.into_iter().filter_map(Result::err).collect();
        let draining = stopping.child_token();
        (Self { devices, left_out: BTreeMap::new(), draining, stopping, watchers }, failures)
    }

    pub fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// Returns the device with this index or, without one, the working device that has the most free memory for each
    /// lease. Free memory alone would not do, since a new lease has yet to take any.
    pub fn pick(&self, index: Option<u32>) -> Result<&Device> {
        if let Some((index, cause)) = index.and_then(|index| self.left_out.get_key_value(&index)) {
            refuse!(DeviceNotFound, "device {index} is left out, so use another. {cause}");
        }
        let candidates = self.devices.iter().filter(|device| index.is_none_or(|index| device.index == index));
        let room_for_each =
            |device: &Device| Some(device.scheduler().ok()?.room() / (device.leases.used() + 1));
        let roomiest = candidates.rev().max_by_key(|device| room_for_each(device));
        roomiest.map(|device| &**device).ok_or_else(|| {
            let served: Vec<_> = self.devices.iter().map(|device| device.index.to_string()).collect();
            Reason::DeviceNotFound.error(format!(
                "the server has no device {}; it serves {}",
                index.unwrap_or(0),
                served.join(", ")
            ))
        })
    }

    pub fn check_not_draining(&self) -> Result<()> {
        if self.draining.is_cancelled() {
            refuse!(
                DeviceUnavailable,
                "the server is stopping, and opens no more leases; try again once it is back"
            );
        }
        Ok(())
    }

    /// Returns the scheduler of the shared worker on the device that [`pick`](Self::pick) chooses.
    pub fn place(&self, index: Option<u32>) -> Result<Arc<Scheduler>> {
        self.pick(index)?.scheduler()
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.watchers.close();
        self.watchers.wait().await;
    }
}

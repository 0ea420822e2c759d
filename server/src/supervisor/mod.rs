//! Starts a worker for each device, watches it, and replaces it.

mod device;
mod health;
mod link;
mod process;
mod self_check;

use std::sync::Arc;

use anyhow::{Context, bail};
use futures_util::future::try_join_all;
use telegpu_graph::{Reason, Result};
use telegpu_worker::messages::{BackendKind, CacheLimits, Settings};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic_health::server::HealthReporter;

pub use device::{Device, Worker};
pub use link::{Completion, Link};
pub use process::{own_command, probe};

use crate::config::Config;
use crate::doctor::Diagnosis;
use crate::scheduler::Scheduler;
use device::Recipe;

/// Estimates are rough, and giving up on a worker costs everyone their tensors.
const OPERATIONS_UNTIL_STUCK: u32 = 5;

pub struct Supervisor {
    devices: Arc<[Arc<Device>]>,
    stopping: CancellationToken,
    watchers: TaskTracker,
}

impl Supervisor {
    pub async fn start(
        config: &Config,
        diagnosis: &Diagnosis,
        health: &HealthReporter,
    ) -> anyhow::Result<Self> {
        let present = diagnosis.platform.devices;
        let indices = config.devices.clone().unwrap_or_else(|| (0..present).collect());
        if let Some(index) =
            indices.last().filter(|&&index| diagnosis.backend == BackendKind::Cuda && index >= present)
        {
            bail!("--devices names device {index}, but the driver sees {present}, numbered from 0");
        }
        let (stopping, watchers) = (CancellationToken::new(), TaskTracker::new());
        let starts = indices.iter().map(async |&index| {
            let recipe = recipe(config, diagnosis.backend, index, indices.len() as u32);
            let (device, watcher) = Device::start(recipe, stopping.clone())
                .await
                .with_context(|| format!("device {index} does not work (--devices can leave it out)"))?;
            watchers.spawn(watcher);
            anyhow::Ok(device)
        });
        let devices: Arc<[_]> = try_join_all(starts).await?.into();
        health::publish(devices.clone(), health.clone()).await;
        Ok(Self { devices, stopping, watchers })
    }

    pub fn devices(&self) -> &[Arc<Device>] {
        &self.devices
    }

    /// The named device, else the working one with the most room.
    pub fn pick(&self, index: Option<u32>) -> Result<&Device> {
        let candidates = self.devices.iter().filter(|device| index.is_none_or(|index| device.index == index));
        let roomiest =
            candidates.rev().max_by_key(|device| device.scheduler().ok().map(|scheduler| scheduler.room()));
        roomiest.map(|device| &**device).ok_or_else(|| {
            let served: Vec<_> = self.devices.iter().map(|device| device.index.to_string()).collect();
            Reason::DeviceNotFound.error(format!(
                "the server has no device {}; it serves {}",
                index.unwrap_or(0),
                served.join(", ")
            ))
        })
    }

    /// The way to that device's shared worker.
    pub fn place(&self, index: Option<u32>) -> Result<Arc<Scheduler>> {
        self.pick(index)?.scheduler()
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.watchers.close();
        self.watchers.wait().await;
    }
}

fn recipe(Config { limits, tuning, .. }: &Config, backend: BackendKind, device: u32, devices: u32) -> Recipe {
    let cache = CacheLimits {
        plans: tuning.cache_plans.get(),
        bytes: tuning.cache_memory,
        instances_per_plan: tuning.cache_instances.get(),
    };
    let settings = Settings {
        backend,
        device,
        devices,
        memory_cap: limits.device_memory,
        streams: tuning.streams.get(),
        cache,
        spin: tuning.spin(),
        trim_after: tuning.pool_idle,
    };
    Recipe {
        settings,
        arena_bytes: tuning.arena,
        stuck_after: limits.max_operation_time * OPERATIONS_UNTIL_STUCK,
    }
}

//! Starts the devices' workers, and has the doctor explain those that do not work.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use telegpu_doctor::{Code, Finding};
use telegpu_graph::printable;
use telegpu_ipc::START_LIMIT;
use telegpu_ipc::messages::{BackendKind, CacheLimits, Settings};
use telegpu_runtime::supervisor::{Recipe, Supervisor};
use telegpu_runtime::users::User;

use crate::config::Config;
use crate::doctor::{Diagnosis, USE_THE_CPU};

/// A worker counts as stuck after this many times `--max-operation-time`. Estimates are rough, and killing a
/// worker costs everyone their tensors.
const OPERATIONS_UNTIL_STUCK: u32 = 5;
/// A plan may have this many steps for each node that `--max-nodes` allows.
const STEPS_PER_NODE: usize = 4;

/// Starts a worker on each wanted device. Those that do not work are left out, and their causes are added to
/// the diagnosis.
pub async fn start(config: &Config, diagnosis: &mut Diagnosis, server: &User) -> Result<Supervisor> {
    let present = diagnosis.devices();
    let indices = config.devices.clone().unwrap_or_else(|| (0..present).collect());
    if let Some(index) =
        indices.last().filter(|&&index| diagnosis.backend == BackendKind::Cuda && index >= present)
    {
        bail!("--devices names device {index}, but the driver sees {present}, numbered from 0");
    }
    let mut unfit = BTreeMap::new();
    let mut recipes = Vec::new();
    for &index in &indices {
        match diagnosis.unfitness(index) {
            Some(finding) => drop(unfit.insert(index, finding.message)),
            None => recipes.push(recipe(config, diagnosis, server, index, indices.len() as u32)?),
        }
    }
    let (mut supervisor, mut failures) = Supervisor::start(recipes).await;
    failures.append(&mut unfit);
    diagnosis.left_out = explain(diagnosis, failures).await;
    if supervisor.devices().is_empty() {
        let causes = Vec::from_iter(diagnosis.left_out.values().map(|cause| format!("{cause}.")));
        bail!("no device works.\n{}\n{USE_THE_CPU}", causes.join("\n"));
    }
    for (&index, cause) in &diagnosis.left_out {
        tracing::error!("leaving device {index} out. {}", printable(&cause.to_string()));
        supervisor.left_out.insert(index, cause.to_string());
    }
    Ok(supervisor)
}

/// Returns the doctor's account of each failure, or else the worker's own.
async fn explain(diagnosis: &mut Diagnosis, failures: BTreeMap<u32, String>) -> BTreeMap<u32, Finding> {
    if failures.is_empty() {
        return BTreeMap::new();
    }
    let causes = diagnosis.explain(&Vec::from_iter(failures.keys().copied())).await;
    let explained = failures.into_iter().zip(causes).map(|((index, failure), cause)| {
        let own = || {
            Code::SELF_TEST_FAILED.error(
                format!("device {index} does not work: {failure}"),
                "Check the card, and the memory that the server's flags ask for",
            )
        };
        (index, cause.unwrap_or_else(own))
    });
    explained.collect()
}

fn recipe(
    config: &Config,
    diagnosis: &Diagnosis,
    server: &User,
    device: u32,
    devices: u32,
) -> Result<Recipe> {
    let Config { limits, tuning, libraries, .. } = config;
    let cache = CacheLimits {
        plans: tuning.cache_plans.get(),
        bytes: tuning.cache_memory,
        instances_per_plan: tuning.cache_instances.get(),
    };
    let settings = Settings {
        backend: diagnosis.backend,
        libraries: serde_json::to_string(&diagnosis.selection())?,
        kernel_cache: tuning.kernel_cache(),
        autotunes: !tuning.no_autotune,
        device,
        devices,
        row: 0,
        server: server.payer(),
        memory_cap: limits.device_memory,
        max_steps: limits.max_nodes.get().saturating_mul(STEPS_PER_NODE),
        streams: tuning.streams.get(),
        cache,
        spin: tuning.spin(),
        trim_after: tuning.pool_idle,
    };
    Ok(Recipe {
        settings,
        server: server.clone(),
        arena_bytes: tuning.arena,
        start_limit: libraries.probe_timeout.unwrap_or(START_LIMIT),
        stuck_after: limits.max_operation_time * OPERATIONS_UNTIL_STUCK,
    })
}

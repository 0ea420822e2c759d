//! Implements `DiagnosticsService`, which describes the server and its devices.

use std::time::Duration;

use futures_util::future::join_all;
use telegpu_ipc::messages::Report;
use telegpu_proto::v1;
use telegpu_proto::v1::diagnostics_service_server::DiagnosticsService;
use telegpu_proto::v1::*;
use telegpu_runtime::supervisor::Device;
use tonic::Request;

use super::call::{Answer, answer};
use crate::Front;

/// How long to wait for a worker's counters before leaving them out. A worker that waits for a stream or for
/// memory answers late.
const REPORT_PATIENCE: Duration = Duration::from_secs(5);

#[tonic::async_trait]
impl DiagnosticsService for Front {
    async fn get_server_info(&self, _: Request<GetServerInfoRequest>) -> Answer<GetServerInfoResponse> {
        answer(Ok(GetServerInfoResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            server_id: self.id.clone(),
            backend: self.doctor.backend().to_owned(),
            libraries: self.doctor.libraries(),
            findings: self.doctor.findings(self.has_stale_files()),
            compilations: self.leases.compiler.compilations(),
        }))
    }

    async fn list_devices(&self, _: Request<ListDevicesRequest>) -> Answer<ListDevicesResponse> {
        answer(Ok(ListDevicesResponse { devices: list_devices(self).await }))
    }

    async fn examine_machine(&self, _: Request<ExamineMachineRequest>) -> Answer<ExamineMachineResponse> {
        answer(Ok(self.doctor.examine(self.has_stale_files()).await))
    }
}

pub async fn list_devices(front: &Front) -> Vec<v1::Device> {
    join_all(front.supervisor.devices().iter().map(|device| describe(device))).await
}

async fn describe(device: &Device) -> v1::Device {
    let mut description = v1::Device {
        index: device.index,
        label: device.label.clone(),
        name: device.info.name.clone(),
        uuid: device.info.uuid.clone(),
        architecture: device.info.architecture.clone(),
        restarts: device.restarts(),
        worker_pid: device.worker_pid().unwrap_or_default(),
        leases: device.leases.used(),
        ..Default::default()
    };
    let Ok(scheduler) = device.scheduler() else { return description };
    description.queued_requests = scheduler.waiting() as u64;
    if let Ok(Ok(report)) = tokio::time::timeout(REPORT_PATIENCE, scheduler.report()).await {
        add_counters(&mut description, report);
    }
    description.healthy = scheduler.link.trouble().is_none();
    description
}

fn add_counters(
    device: &mut v1::Device,
    Report { memory, bytes_in_use, tensors, graphs, cache, streams, .. }: Report,
) {
    device.tensors = tensors;
    device.graphs = graphs;
    device.memory = Some(MemoryCounters {
        total_bytes: memory.total,
        free_bytes: memory.free,
        used_bytes: bytes_in_use,
        pooled_bytes: memory.pooled,
    });
    device.cache = Some(CacheCounters {
        plans: cache.plans,
        instances: cache.instances,
        size_bytes: cache.bytes,
        hits: cache.hits,
        misses: cache.misses,
        evictions: cache.evictions,
        instantiations: cache.instantiations,
        updates: cache.updates,
        direct_runs: cache.direct_runs,
        trials: cache.trials,
        replays: cache.replays,
    });
    device.streams = Some(StreamCounters {
        limit: streams.limit,
        created: streams.created,
        busy: streams.busy,
        loans: streams.loans,
        waits: streams.waits,
    });
}

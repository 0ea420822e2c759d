use std::time::Duration;

use futures_util::future::join_all;
use telegpu_proto::v1::diagnostics_service_server::DiagnosticsService;
use telegpu_proto::v1::{self, *};
use telegpu_worker::messages::Report;
use tonic::Request;

use super::{Answer, answer};
use crate::doctor::Code;
use crate::server::Front;
use crate::supervisor::Device;

/// A worker that waits for a stream or for memory answers late. Its counters are then left out.
const REPORT_PATIENCE: Duration = Duration::from_secs(5);

#[tonic::async_trait]
impl DiagnosticsService for Front {
    async fn get_server_info(&self, _: Request<GetServerInfoRequest>) -> Answer<GetServerInfoResponse> {
        let libraries = self.diagnosis.libraries().into_iter();
        answer(Ok(GetServerInfoResponse {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            server_id: self.id.clone(),
            backend: self.diagnosis.backend.name().to_owned(),
            libraries: libraries.map(|(name, version)| Library { name, version }).collect(),
            findings: self.findings(),
            compilations: self.leases.compiler.compilations(),
        }))
    }

    async fn list_devices(&self, _: Request<ListDevicesRequest>) -> Answer<ListDevicesResponse> {
        answer(Ok(ListDevicesResponse { devices: list_devices(self).await }))
    }

    async fn examine_machine(&self, _: Request<ExamineMachineRequest>) -> Answer<ExamineMachineResponse> {
        let served = Vec::from_iter(self.supervisor.devices().iter().map(|device| device.index));
        let wanted = Vec::from_iter(served.iter().chain(self.supervisor.left_out.keys()).copied());
        let (report, mut findings) = self.examiner.examine(&self.diagnosis, &wanted, served).await;
        // What the server saw at its start may have changed since, or be told better now.
        let is_news = |old: &Finding| {
            Code::DEVICE_LEFT_OUT.names(old) || findings.iter().all(|new| new.code != old.code)
        };
        findings.extend(Vec::from_iter(self.findings().into_iter().filter(is_news)));
        findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        answer(Ok(ExamineMachineResponse { report: Some(report), findings }))
    }
}

impl Front {
    fn findings(&self) -> Vec<Finding> {
        let broken =
            self.supervisor.devices().iter().filter_map(|device| device.scheduler().err()).map(|error| {
                let remedy =
                    "The server keeps starting new workers. If none lasts, read its log and check the card";
                Code::DEVICE_UNAVAILABLE.error(error.message(), remedy)
            });
        let left_out = self.supervisor.left_out.iter().flat_map(|(index, cause)| {
            let message = format!(
                "device {index} failed when the server started ({}), and the others serve without it",
                cause.code
            );
            [Code::DEVICE_LEFT_OUT.error(message, "Once it is mended, restart the server"), cause.clone()]
        });
        // The details are for the admin, who has the log.
        let stale = self.reload_problems().take(1).map(|_| {
            Code::RELOAD_FAILED.warning(
                "the users file or a certificate was changed and does not load, so the old one is in use",
                "Its admin finds the cause in the server's log",
            )
        });
        broken.chain(stale).chain(left_out).chain(self.diagnosis.findings.iter().cloned()).collect()
    }
}

pub async fn list_devices(front: &Front) -> Vec<v1::Device> {
    join_all(front.supervisor.devices().iter().map(|device| describe(front, device))).await
}

async fn describe(front: &Front, device: &Device) -> v1::Device {
    let mut description = v1::Device {
        index: device.index,
        label: device.label.clone(),
        name: device.info.name.clone(),
        uuid: device.info.uuid.clone(),
        architecture: device.info.architecture.clone(),
        restarts: device.restarts(),
        ..Default::default()
    };
    let Ok(scheduler) = device.scheduler() else { return description };
    description.worker_pid = scheduler.link.process_id;
    description.leases = front.leases.count_on(device) as u64;
    description.queued_requests = scheduler.waiting() as u64;
    if let Ok(Ok(report)) = tokio::time::timeout(REPORT_PATIENCE, scheduler.report()).await {
        add_counters(&mut description, report);
    }
    description.healthy = scheduler.link.loss().is_none();
    description
}

fn add_counters(
    device: &mut v1::Device,
    Report { memory, bytes_in_use, tensors, graphs, cache, streams }: Report,
) {
    (device.tensors, device.graphs) = (tensors, graphs);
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

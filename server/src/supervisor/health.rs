//! Keeps gRPC health true to the devices.

use std::sync::Arc;

use futures_util::future::select_all;
use tokio_util::sync::CancellationToken;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::Device;
use crate::rpc::COMPUTE_SERVICES;

/// Each device is reported under its label. The server and its services serve while any device does,
/// until it drains.
pub async fn publish(devices: Arc<[Arc<Device>]>, draining: CancellationToken, reporter: HealthReporter) {
    let mut changes: Vec<_> = devices.iter().map(|device| device.changes()).collect();
    report(&devices, &reporter).await;
    tokio::spawn(async move {
        let follow = async {
            while select_all(changes.iter_mut().map(|changes| Box::pin(changes.changed()))).await.0.is_ok() {
                report(&devices, &reporter).await;
            }
        };
        draining.run_until_cancelled(follow).await;
        for service in [""].into_iter().chain(COMPUTE_SERVICES) {
            reporter.set_service_status(service, ServingStatus::NotServing).await;
        }
    });
}

async fn report(devices: &[Arc<Device>], reporter: &HealthReporter) {
    let status = |is_healthy| if is_healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
    for device in devices {
        reporter.set_service_status(&device.label, status(device.is_healthy())).await;
    }
    for service in [""].into_iter().chain(COMPUTE_SERVICES) {
        reporter.set_service_status(service, status(devices.iter().any(|device| device.is_healthy()))).await;
    }
}

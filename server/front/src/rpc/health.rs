//! Keeps the gRPC health service in step with the state of the devices and the models.

use std::sync::Arc;

use futures_util::future::select_all;
use futures_util::{StreamExt, stream};
use telegpu_proto::inference::grpc_inference_service_server;
use telegpu_proto::v1::{
    gemm_service_server, graph_service_server, lease_service_server, tensor_service_server,
    text_service_server,
};
use tonic::codegen::BoxStream;
use tonic::{Code, Request, Response};
use tonic_health::ServingStatus;
use tonic_health::pb::health_check_response::ServingStatus::ServiceUnknown;
use tonic_health::pb::health_server::Health;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tonic_health::server::{HealthReporter, HealthService};

use super::call::Answer;
use crate::Front;

/// The services that need a working device.
const COMPUTE_SERVICES: [&str; 4] = [
    gemm_service_server::SERVICE_NAME,
    graph_service_server::SERVICE_NAME,
    lease_service_server::SERVICE_NAME,
    tensor_service_server::SERVICE_NAME,
];

/// The services that also need every model to be on a device. The empty name stands for the server as a whole.
const MODEL_SERVICES: [&str; 3] =
    ["", grpc_inference_service_server::SERVICE_NAME, text_service_server::SERVICE_NAME];

/// The library's service, except that watching an unknown name is no error, as gRPC's health protocol requires.
pub struct Service(HealthService);

impl Service {
    pub fn new(reporter: HealthReporter) -> Self {
        Self(HealthService::from_health_reporter(reporter))
    }
}

#[tonic::async_trait]
impl Health for Service {
    type WatchStream = BoxStream<HealthCheckResponse>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Answer<HealthCheckResponse> {
        self.0.check(request).await
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Answer<Self::WatchStream> {
        match self.0.watch(request).await {
            Ok(changes) => Ok(changes.map(StreamExt::boxed)),
            // Every name is registered before the server listens, so an unknown one stays unknown.
            Err(status) if status.code() == Code::NotFound => {
                let unknown = HealthCheckResponse { status: ServiceUnknown.into() };
                Ok(Response::new(stream::iter([Ok(unknown)]).chain(stream::pending()).boxed()))
            }
            Err(status) => Err(status),
        }
    }
}

/// Publishes each device's health under its label. The compute services count as serving while any device
/// does, until the server drains.
pub async fn publish(front: Arc<Front>, reporter: HealthReporter) {
    let mut devices: Vec<_> = front.supervisor.devices().iter().map(|device| device.changes()).collect();
    report(&front, &reporter).await;
    tokio::spawn(async move {
        let follow = async {
            loop {
                tokio::select! {
                    _ = select_all(devices.iter_mut().map(|changes| Box::pin(changes.changed()))) => {}
                    () = front.models.changed() => {}
                }
                report(&front, &reporter).await;
            }
        };
        front.supervisor.draining.run_until_cancelled(follow).await;
        for service in MODEL_SERVICES.into_iter().chain(COMPUTE_SERVICES) {
            reporter.set_service_status(service, ServingStatus::NotServing).await;
        }
    });
}

async fn report(front: &Front, reporter: &HealthReporter) {
    let status = |is_healthy| if is_healthy { ServingStatus::Serving } else { ServingStatus::NotServing };
    let devices = front.supervisor.devices();
    for device in devices {
        reporter.set_service_status(&device.label, status(device.is_healthy())).await;
    }
    for service in COMPUTE_SERVICES {
        reporter.set_service_status(service, status(devices.iter().any(|device| device.is_healthy()))).await;
    }
    for service in MODEL_SERVICES {
        reporter.set_service_status(service, status(front.check_ready().is_ok())).await;
    }
}

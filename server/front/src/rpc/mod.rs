//! The gRPC services. Each finds the caller's lease or model, and hands the call to it.

mod call;
mod diagnostics;
mod gemm;
mod graph;
pub mod health;
mod inference;
mod lease;
mod model;
mod tensor;
mod text;
mod transfer;
mod usage;

use std::sync::Arc;

use telegpu_proto::FILE_DESCRIPTOR_SET;
use telegpu_proto::inference::grpc_inference_service_server::GrpcInferenceServiceServer;
use telegpu_proto::v1::diagnostics_service_server::DiagnosticsServiceServer;
use telegpu_proto::v1::gemm_service_server::GemmServiceServer;
use telegpu_proto::v1::graph_service_server::GraphServiceServer;
use telegpu_proto::v1::lease_service_server::LeaseServiceServer;
use telegpu_proto::v1::model_service_server::ModelServiceServer;
use telegpu_proto::v1::tensor_service_server::TensorServiceServer;
use telegpu_proto::v1::text_service_server::TextServiceServer;
use telegpu_proto::v1::usage_service_server::UsageServiceServer;
use telegpu_proto::v1::{diagnostics_service_server, model_service_server, usage_service_server};
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::HealthReporter;

use crate::Front;

pub use diagnostics::list_devices;
pub use usage::user_usage;

/// The size limit for a health request. It is small, since anyone may send one and it holds only a service's name.
const HEALTH_MESSAGE_BYTES: usize = 1024;

pub async fn routes(front: &Arc<Front>, health: HealthReporter) -> anyhow::Result<Routes> {
    let limit = front.limits.max_message as usize;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    for service in [
        diagnostics_service_server::SERVICE_NAME,
        model_service_server::SERVICE_NAME,
        usage_service_server::SERVICE_NAME,
    ] {
        health.set_service_status(service, tonic_health::ServingStatus::Serving).await;
    }
    Ok(Routes::new(LeaseServiceServer::from_arc(front.clone()).max_decoding_message_size(limit))
        .add_service(TensorServiceServer::from_arc(front.clone()).max_decoding_message_size(limit))
        .add_service(GemmServiceServer::from_arc(front.clone()).max_decoding_message_size(limit))
        .add_service(GraphServiceServer::from_arc(front.clone()).max_decoding_message_size(limit))
        .add_service(GrpcInferenceServiceServer::from_arc(front.clone()).max_decoding_message_size(limit))
        .add_service(TextServiceServer::from_arc(front.clone()).max_decoding_message_size(limit))
        .add_service(ModelServiceServer::from_arc(front.clone()))
        .add_service(DiagnosticsServiceServer::from_arc(front.clone()))
        .add_service(UsageServiceServer::from_arc(front.clone()))
        .add_service(
            HealthServer::new(health::Service::new(health)).max_decoding_message_size(HEALTH_MESSAGE_BYTES),
        )
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

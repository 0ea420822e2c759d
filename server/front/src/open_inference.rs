//! The calls of the Open Inference Protocol, as far as they are the same over gRPC and over HTTP.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use telegpu_graph::{Result, refuse};
use telegpu_proto::inference::*;
use telegpu_proto::v1::{ModelInfo, ModelState};
use telegpu_runtime::leases::Charge;
use telegpu_serving::{Models, Port, Requester, Served};

pub const MAX_ID_BYTES: usize = 1024;
const EXTENSIONS: [&str; 6] = [
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "schedule_policy",
    "statistics",
];

pub async fn infer(
    models: &Models,
    requester: &Requester,
    mut request: ModelInferRequest,
) -> Result<(ModelInferResponse, Arc<Charge>)> {
    if request.id.len() > MAX_ID_BYTES {
        refuse!(
            LimitExceeded,
            "the request's id has {} bytes, and the limit is {MAX_ID_BYTES}; shorten it",
            request.id.len()
        );
    }
    let served = models.find(&request.model_name, &request.model_version)?;
    let id = std::mem::take(&mut request.id);
    let (response, charge) = served.infer(requester, request).await?;
    Ok((ModelInferResponse { id, ..response }, charge))
}

pub fn check_load(has_parameters: bool) -> Result<()> {
    if has_parameters {
        refuse!(Unsupported, "a load takes no configuration and no files; put them in the server's folder");
    }
    Ok(())
}

pub fn server_metadata() -> ServerMetadataResponse {
    ServerMetadataResponse {
        name: "telegpu".to_owned(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        extensions: EXTENSIONS.map(str::to_owned).into(),
    }
}

fn platform(served: &Served) -> String {
    if served.model.layout.is_packed { "huggingface_safetensors" } else { "onnx_onnxv1" }.to_owned()
}

pub fn metadata(served: &Served, models: &Models) -> ModelMetadataResponse {
    let model = &served.model;
    let versions = models.versions_of(&model.name);
    let tensor = |(port, shape): (&Port, _)| TensorMetadata {
        name: port.name.clone(),
        datatype: datatype(port.dtype).0.to_owned(),
        shape,
    };
    ModelMetadataResponse {
        name: model.name.clone(),
        versions: versions.iter().map(|served| served.model.version.to_string()).collect(),
        platform: platform(served),
        inputs: model.public_inputs().map(tensor).collect(),
        outputs: model.public_outputs().map(tensor).collect(),
    }
}

pub fn config(served: &Served) -> ModelConfig {
    let model = &served.model;
    let max_batch_size = model.signature.max_batch_size;
    let parts = |(port, shape): (&Port, Vec<i64>)| {
        let dims = shape.into_iter().skip((max_batch_size > 0).into()).collect();
        (port.name.clone(), datatype(port.dtype).1.into(), dims)
    };
    let inputs = model.public_inputs().map(parts);
    let outputs = model.public_outputs().map(parts);
    let mut preferred_batch_size = Vec::from_iter(model.layout.batch_sizes.iter().map(|&size| size as i32));
    preferred_batch_size.dedup();
    ModelConfig {
        name: model.name.clone(),
        platform: platform(served),
        max_batch_size: max_batch_size as i32,
        input: inputs.map(|(name, data_type, dims)| ModelInput { name, data_type, dims }).collect(),
        output: outputs.map(|(name, data_type, dims)| ModelOutput { name, data_type, dims }).collect(),
        dynamic_batching: model
            .layout
            .max_batch_size()
            .map(|_| ModelDynamicBatching { preferred_batch_size }),
    }
}

/// An empty name asks for all models, and an empty version for all of a model's.
pub fn statistics(models: &Models, name: &str, version: &str) -> Result<ModelStatisticsResponse> {
    let chosen = match (name, version) {
        ("", _) => models.known().into_iter().flat_map(|(_, served)| served).collect(),
        (_, "") => models.find(name, version).map(|_| models.versions_of(name))?,
        _ => vec![models.find(name, version)?],
    };
    Ok(ModelStatisticsResponse { model_stats: chosen.iter().map(|served| statistics_of(served)).collect() })
}

fn statistics_of(Served { model, statistics, .. }: &Served) -> ModelStatistics {
    let totals = statistics.totals();
    let sum = |count, time: Duration| Some(StatisticDuration { count, ns: time.as_nanos() as u64 });
    let rest = totals.time.saturating_sub(totals.queue_time + totals.input_time + totals.device_time);
    let latest = totals.latest.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    ModelStatistics {
        name: model.name.clone(),
        version: model.version.to_string(),
        last_inference: latest.as_millis() as u64,
        inference_count: totals.rows,
        execution_count: totals.runs,
        inference_stats: Some(InferStatistics {
            success: sum(totals.requests, totals.time),
            fail: sum(totals.failures, totals.failure_time),
            queue: sum(totals.requests, totals.queue_time),
            compute_input: sum(totals.requests, totals.input_time),
            compute_infer: sum(totals.requests, totals.device_time),
            compute_output: sum(totals.requests, rest),
            cache_hit: sum(0, Duration::ZERO),
            cache_miss: sum(0, Duration::ZERO),
        }),
    }
}

pub async fn index(models: &Models, only_ready: bool) -> Vec<ModelIndex> {
    let entries = models.list().await.into_iter().flat_map(index_entries);
    entries.filter(|entry| !only_ready || entry.state == "READY").collect()
}

/// Gives an entry for each version that is served, and one without a version if there is none, or a load has failed.
fn index_entries(info: ModelInfo) -> Vec<ModelIndex> {
    let state = match info.state() {
        ModelState::Ready => "READY",
        ModelState::Loading => "LOADING",
        _ => "UNAVAILABLE",
    };
    let entry = |version, state: &str, reason| ModelIndex {
        name: info.name.clone(),
        version,
        state: state.to_owned(),
        reason,
    };
    let mut entries =
        Vec::from_iter(info.versions.iter().map(|version| entry(version.to_string(), state, String::new())));
    if entries.is_empty() || !info.problem.is_empty() {
        entries.push(entry(
            String::new(),
            if entries.is_empty() { state } else { "UNAVAILABLE" },
            info.problem.clone(),
        ));
    }
    entries
}

//! Implements the Open Inference Protocol, for served models.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use telegpu_graph::{Result, refuse};
use telegpu_proto::TraceParent;
use telegpu_proto::http2::MAX_STREAMS;
use telegpu_proto::inference::grpc_inference_service_server::GrpcInferenceService;
use telegpu_proto::inference::*;
use telegpu_proto::v1::{ModelInfo, ModelState};
use telegpu_runtime::leases::{Background, Backlog, Charge};
use telegpu_runtime::logging::CallLog;
use telegpu_runtime::users::User;
use telegpu_serving::{Models, Port, Served};
use tonic::{Request, Status, Streaming};

use super::call::{Answer, answer};
use crate::Front;
use crate::auth::user_of;
use crate::middleware::Unsent;

const MAX_ID_BYTES: usize = 1024;
const PLATFORM: &str = "onnx_onnxv1";
const EXTENSIONS: [&str; 5] =
    ["classification", "model_configuration", "model_repository", "schedule_policy", "statistics"];

#[tonic::async_trait]
impl GrpcInferenceService for Front {
    type ModelStreamInferStream = BoxStream<'static, Result<ModelStreamInferResponse, Status>>;

    async fn server_live(&self, _: Request<ServerLiveRequest>) -> Answer<ServerLiveResponse> {
        answer(Ok(ServerLiveResponse { live: true }))
    }

    async fn server_ready(&self, _: Request<ServerReadyRequest>) -> Answer<ServerReadyResponse> {
        answer(Ok(ServerReadyResponse { ready: self.check_ready().is_ok() }))
    }

    async fn model_ready(&self, request: Request<ModelReadyRequest>) -> Answer<ModelReadyResponse> {
        let ModelReadyRequest { name, version } = request.get_ref();
        let ready = self.models.find(name, version).and_then(|served| served.check_ready()).is_ok();
        answer(Ok(ModelReadyResponse { ready }))
    }

    async fn server_metadata(&self, _: Request<ServerMetadataRequest>) -> Answer<ServerMetadataResponse> {
        answer(Ok(ServerMetadataResponse {
            name: "telegpu".to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            extensions: EXTENSIONS.map(str::to_owned).into(),
        }))
    }

    async fn model_metadata(&self, request: Request<ModelMetadataRequest>) -> Answer<ModelMetadataResponse> {
        let ModelMetadataRequest { name, version } = request.get_ref();
        answer(self.models.find(name, version).map(|served| metadata(&served, &self.models)))
    }

    async fn model_config(&self, request: Request<ModelConfigRequest>) -> Answer<ModelConfigResponse> {
        let ModelConfigRequest { name, version } = request.get_ref();
        answer(
            self.models
                .find(name, version)
                .map(|served| ModelConfigResponse { config: Some(config(&served)) }),
        )
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Answer<ModelInferResponse> {
        let response = async {
            let user = user_of(&request)?;
            self.caller(user).infer(request.into_inner()).await
        };
        let unsent = Unsent::default();
        let response = response.await.map(|(response, charge)| {
            unsent.add(charge);
            response
        });
        answer_charged(response, unsent)
    }

    async fn model_stream_infer(
        &self,
        request: Request<Streaming<ModelInferRequest>>,
    ) -> Answer<Self::ModelStreamInferStream> {
        let unsent = Unsent::default();
        let trace = request.extensions().get::<TraceParent>().copied();
        let replies = user_of(&request).map(|user| {
            let caller = Arc::new(self.caller(user));
            let replies = request.into_inner().map_ok(move |request| {
                let caller = caller.clone();
                async move { Ok(caller.infer_on_stream(request, trace).await) }
            });
            // A reply that waits behind a slower one still counts against its user's backlog.
            let replies = replies.try_buffered(MAX_STREAMS as usize);
            let unsent = unsent.clone();
            let hand_over = move |(reply, charge): (_, Option<_>)| {
                if let Some(charge) = charge {
                    unsent.add(charge);
                }
                reply
            };
            replies.map_ok(hand_over).boxed()
        });
        answer_charged(replies, unsent)
    }

    async fn model_statistics(
        &self,
        request: Request<ModelStatisticsRequest>,
    ) -> Answer<ModelStatisticsResponse> {
        let models = match request.get_ref() {
            ModelStatisticsRequest { name, .. } if name.is_empty() => {
                Ok(self.models.known().into_iter().flat_map(|(_, served)| served).collect())
            }
            ModelStatisticsRequest { name, version } if version.is_empty() => {
                self.models.find(name, version).map(|_| self.models.versions_of(name))
            }
            ModelStatisticsRequest { name, version } => {
                self.models.find(name, version).map(|served| vec![served])
            }
        };
        answer(models.map(|models| ModelStatisticsResponse {
            model_stats: models.iter().map(|served| statistics(served)).collect(),
        }))
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> Answer<RepositoryIndexResponse> {
        let is_wanted = |info: &ModelInfo| !request.get_ref().ready || info.state() == ModelState::Ready;
        answer(Ok(RepositoryIndexResponse {
            models: self.models.list().await.into_iter().filter(is_wanted).flat_map(index).collect(),
        }))
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> Answer<RepositoryModelLoadResponse> {
        let loaded = async {
            if !request.get_ref().parameters.is_empty() {
                refuse!(
                    Unsupported,
                    "a load takes no configuration and no files; put them in the server's folder"
                );
            }
            self.models.load(&user_of(&request)?, request.into_inner().model_name, None).await
        };
        answer(loaded.await.map(|_| RepositoryModelLoadResponse {}))
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelUnloadRequest>,
    ) -> Answer<RepositoryModelUnloadResponse> {
        let unloaded = async { self.models.unload(&user_of(&request)?, &request.get_ref().model_name).await };
        answer(unloaded.await.map(|()| RepositoryModelUnloadResponse {}))
    }
}

fn answer_charged<T>(outcome: Result<T>, unsent: Unsent) -> Answer<T> {
    let mut response = answer(outcome)?;
    response.extensions_mut().insert(unsent);
    Ok(response)
}

impl Front {
    fn caller(&self, user: User) -> Caller {
        Caller {
            models: self.models.clone(),
            backlog: self.leases.backlog_without_lease(&user),
            background: self.leases.background(&user),
            user,
        }
    }
}

/// What one user's requests to models need.
struct Caller {
    models: Arc<Models>,
    user: User,
    backlog: Arc<Backlog>,
    background: Background,
}

impl Caller {
    async fn infer(&self, mut request: ModelInferRequest) -> Result<(ModelInferResponse, Arc<Charge>)> {
        if request.id.len() > MAX_ID_BYTES {
            refuse!(
                LimitExceeded,
                "the request's id has {} bytes, and the limit is {MAX_ID_BYTES}; shorten it",
                request.id.len()
            );
        }
        let served = self.models.find(&request.model_name, &request.model_version)?;
        let id = std::mem::take(&mut request.id);
        let (response, charge) = served.infer(&self.user, &self.backlog, &self.background, request).await?;
        Ok((ModelInferResponse { id, ..response }, charge))
    }

    async fn infer_on_stream(
        &self,
        request: ModelInferRequest,
        trace: Option<TraceParent>,
    ) -> (ModelStreamInferResponse, Option<Arc<Charge>>) {
        let id = if request.id.len() <= MAX_ID_BYTES { request.id.clone() } else { String::new() };
        let (mut response, error_message, charge) = match self.infer(request).await {
            Ok((response, charge)) => (response, String::new(), Some(charge)),
            Err(error) => {
                let error = CallLog::new("ModelStreamInfer", trace).note(error, Some(&self.user));
                (ModelInferResponse { id, ..Default::default() }, error.to_string(), None)
            }
        };
        // Triton's clients wait for this mark, since some of its models answer a request several times.
        let mark =
            InferParameter { parameter_choice: Some(infer_parameter::ParameterChoice::BoolParam(true)) };
        response.parameters.insert("triton_final_response".to_owned(), mark);
        (ModelStreamInferResponse { error_message, infer_response: Some(response) }, charge)
    }
}

fn metadata(Served { model, .. }: &Served, models: &Models) -> ModelMetadataResponse {
    let tensor = |port: &Port| TensorMetadata {
        name: port.name.clone(),
        datatype: datatype(port.dtype).0.to_owned(),
        shape: port.shape(),
    };
    ModelMetadataResponse {
        name: model.name.clone(),
        versions: models
            .versions_of(&model.name)
            .iter()
            .map(|served| served.model.version.to_string())
            .collect(),
        platform: PLATFORM.to_owned(),
        inputs: model.layout.inputs.iter().map(tensor).collect(),
        outputs: model.layout.outputs.iter().map(tensor).collect(),
    }
}

fn config(Served { model, .. }: &Served) -> ModelConfig {
    let layout = &model.layout;
    let max_batch_size = model.layout.max_batch_size();
    let parts = |port: &Port| {
        (
            port.name.clone(),
            datatype(port.dtype).1.into(),
            port.shape().split_off(max_batch_size.is_some().into()),
        )
    };
    let preferred_batch_size = layout.batch_sizes.iter().map(|&size| size as i32).collect();
    ModelConfig {
        name: model.name.clone(),
        platform: PLATFORM.to_owned(),
        max_batch_size: max_batch_size.unwrap_or(0) as i32,
        input: layout
            .inputs
            .iter()
            .map(parts)
            .map(|(name, data_type, dims)| ModelInput { name, data_type, dims })
            .collect(),
        output: layout
            .outputs
            .iter()
            .map(parts)
            .map(|(name, data_type, dims)| ModelOutput { name, data_type, dims })
            .collect(),
        dynamic_batching: max_batch_size.map(|_| ModelDynamicBatching { preferred_batch_size }),
    }
}

fn statistics(Served { model, statistics, .. }: &Served) -> ModelStatistics {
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
        }),
    }
}

/// Gives an entry for each version that is served, or one without a version.
fn index(info: ModelInfo) -> Vec<ModelIndex> {
    let state = match info.state() {
        ModelState::Ready => "READY",
        ModelState::Loading => "LOADING",
        _ => "UNAVAILABLE",
    };
    let entry = |version| ModelIndex {
        name: info.name.clone(),
        version,
        state: state.to_owned(),
        reason: info.problem.clone(),
    };
    let none = info.versions.is_empty().then(String::new);
    info.versions.iter().map(u64::to_string).chain(none).map(entry).collect()
}

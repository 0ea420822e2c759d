//! Implements the Open Inference Protocol, for served models.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use telegpu_graph::{Result, refuse};
use telegpu_proto::TraceParent;
use telegpu_proto::http2::MAX_STREAMS;
use telegpu_proto::inference::grpc_inference_service_server::GrpcInferenceService;
use telegpu_proto::inference::*;
use telegpu_runtime::leases::{Background, Backlog, Charge};
use telegpu_runtime::logging::CallLog;
use telegpu_runtime::users::User;
use telegpu_serving::Models;
use tonic::{Request, Status, Streaming};

use super::call::{Answer, answer};
use super::descriptions::{config, index, metadata, statistics};
use crate::Front;
use crate::auth::user_of;
use crate::middleware::Unsent;

const MAX_ID_BYTES: usize = 1024;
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
        let is_wanted = |entry: &ModelIndex| !request.get_ref().ready || entry.state == "READY";
        answer(Ok(RepositoryIndexResponse {
            models: self.models.list().await.into_iter().flat_map(index).filter(is_wanted).collect(),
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

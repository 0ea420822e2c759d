//! Implements the Open Inference Protocol, for served models.

use std::sync::Arc;

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use telegpu_graph::Result;
use telegpu_proto::TraceParent;
use telegpu_proto::http2::MAX_STREAMS;
use telegpu_proto::inference::grpc_inference_service_server::GrpcInferenceService;
use telegpu_proto::inference::*;
use telegpu_runtime::leases::Charge;
use telegpu_runtime::logging::CallLog;
use telegpu_serving::{Models, Requester};
use tonic::{Request, Status, Streaming};

use super::call::{Answer, answer, answer_charged, answer_unsent};
use crate::Front;
use crate::auth::user_of;
use crate::middleware::Unsent;
use crate::open_inference::{
    MAX_ID_BYTES, check_load, config, index, infer, metadata, server_metadata, statistics,
};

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
        answer(Ok(server_metadata()))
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
            infer(&self.models, &self.requester(user), request.into_inner()).await
        };
        answer_charged(response.await)
    }

    async fn model_stream_infer(
        &self,
        request: Request<Streaming<ModelInferRequest>>,
    ) -> Answer<Self::ModelStreamInferStream> {
        let unsent = Unsent::default();
        let trace = request.extensions().get::<TraceParent>().copied();
        let replies = user_of(&request).map(|user| {
            let models = self.models.clone();
            let requester = self.requester(user);
            let replies = request.into_inner().map_ok(move |request| {
                let models = models.clone();
                let requester = requester.clone();
                async move { Ok(infer_on_stream(&models, &requester, request, trace).await) }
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
        answer_unsent(replies, unsent)
    }

    async fn model_statistics(
        &self,
        request: Request<ModelStatisticsRequest>,
    ) -> Answer<ModelStatisticsResponse> {
        let ModelStatisticsRequest { name, version } = request.get_ref();
        answer(statistics(&self.models, name, version))
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> Answer<RepositoryIndexResponse> {
        answer(Ok(RepositoryIndexResponse { models: index(&self.models, request.get_ref().ready).await }))
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> Answer<RepositoryModelLoadResponse> {
        let loaded = async {
            check_load(!request.get_ref().parameters.is_empty())?;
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

async fn infer_on_stream(
    models: &Models,
    requester: &Requester,
    request: ModelInferRequest,
    trace: Option<TraceParent>,
) -> (ModelStreamInferResponse, Option<Arc<Charge>>) {
    let id = if request.id.len() <= MAX_ID_BYTES { request.id.clone() } else { String::new() };
    let (mut response, error_message, charge) = match infer(models, requester, request).await {
        Ok((response, charge)) => (response, String::new(), Some(charge)),
        Err(error) => {
            let error = CallLog::new("ModelStreamInfer", trace).note(error, Some(&requester.user));
            (ModelInferResponse { id, ..Default::default() }, error.to_string(), None)
        }
    };
    // Triton's clients wait for this mark, since some of its models answer a request several times.
    let mark = InferParameter { parameter_choice: Some(infer_parameter::ParameterChoice::BoolParam(true)) };
    response.parameters.insert("triton_final_response".to_owned(), mark);
    (ModelStreamInferResponse { error_message, infer_response: Some(response) }, charge)
}

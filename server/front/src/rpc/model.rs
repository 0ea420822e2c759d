//! Implements `ModelService`, which lists, loads and unloads served models.

use telegpu_proto::v1::model_service_server::ModelService;
use telegpu_proto::v1::*;
use tonic::Request;

use super::call::{Answer, answer};
use crate::Front;
use crate::auth::user_of;

#[tonic::async_trait]
impl ModelService for Front {
    async fn list_models(&self, _: Request<ListModelsRequest>) -> Answer<ListModelsResponse> {
        answer(Ok(ListModelsResponse { models: self.models.list().await }))
    }

    async fn load_model(&self, request: Request<LoadModelRequest>) -> Answer<LoadModelResponse> {
        let caller = user_of(&request);
        let LoadModelRequest { name, version } = request.into_inner();
        let loaded = async { self.models.load(&caller?, name, version).await };
        answer(loaded.await.map(|model| LoadModelResponse { model: Some(model) }))
    }

    async fn unload_model(&self, request: Request<UnloadModelRequest>) -> Answer<UnloadModelResponse> {
        let unloaded = async { self.models.unload(&user_of(&request)?, &request.get_ref().name).await };
        answer(unloaded.await.map(|()| UnloadModelResponse {}))
    }
}

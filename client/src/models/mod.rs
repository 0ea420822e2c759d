//! The models that a server serves from its `--models` folder. They need no lease.
//!
//! ```no_run
//! # use telegpu_client::{Connection, HostTensor};
//! # async fn example(ids: HostTensor, mask: HostTensor) -> telegpu_client::Result<()> {
//! let model = Connection::new("127.0.0.1:7171")?.model("minilm");
//! let embeddings = model.embed(["A remote GPU that feels local."]).await?;
//! let reply = model.infer().input("input_ids", &ids).input("attention_mask", &mask).await?;
//! let embedding: Vec<f32> = reply.get("embedding")?.to_vec()?;
//! # Ok(()) }
//! ```

mod served;
mod text;

pub use served::{Infer, ServedModel};
use telegpu_graph::Result;
pub use telegpu_proto::inference::Inference;
use telegpu_proto::v1::model_service_client::ModelServiceClient;
use telegpu_proto::v1::{ListModelsRequest, LoadModelRequest, UnloadModelRequest};
pub use telegpu_proto::v1::{ModelInfo, ModelState, ModelTensor, ModelTrial, Rank, TrialKind, TrialVerdict};
pub use text::{Embed, Embeddings, Rerank};

use crate::Connection;
use crate::connection::{Channel, PATIENCE};

impl Connection {
    /// Lists the models that are served, and those that only lie in the server's folder.
    pub async fn models(&self) -> Result<Vec<ModelInfo>> {
        let listed = self.call(PATIENCE, ListModelsRequest {}, async |channel, request| {
            service(channel).list_models(request).await
        });
        Ok(listed.await?.models)
    }

    /// Serves the given version from the server's folder, or else those that the model's settings name, and returns
    /// once it is warm. If that fails, the old version goes on serving. Only an admin may call this.
    pub async fn load_model(&self, name: impl Into<String>, version: Option<u64>) -> Result<ModelInfo> {
        let owner = self.as_owner()?;
        let loaded =
            owner.call(None, LoadModelRequest { name: name.into(), version }, async |channel, request| {
                service(channel).load_model(request).await
            });
        Ok(loaded.await?.model.unwrap_or_default())
    }

    /// Stops serving a model, and frees its memory. Only an admin may call this.
    pub async fn unload_model(&self, name: impl Into<String>) -> Result<()> {
        let owner = self.as_owner()?;
        let unloaded =
            owner.call(None, UnloadModelRequest { name: name.into() }, async |channel, request| {
                service(channel).unload_model(request).await
            });
        unloaded.await.map(drop)
    }

    /// Names a served model. The server is not asked about it until it is called.
    pub fn model(&self, name: impl Into<String>) -> ServedModel {
        ServedModel::new(self.clone().for_any_server(), name.into())
    }
}

/// The size of its replies is not limited, since they grow with the models' inputs and outputs.
fn service(channel: Channel) -> ModelServiceClient<Channel> {
    ModelServiceClient::new(channel).max_decoding_message_size(usize::MAX)
}

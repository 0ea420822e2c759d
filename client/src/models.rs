//! The models that a server serves from its `--models` folder. They need no lease.
//!
//! ```no_run
//! # use telegpu_client::{Connection, HostTensor};
//! # async fn example(ids: HostTensor, mask: HostTensor) -> telegpu_client::Result<()> {
//! let model = Connection::new("127.0.0.1:7171")?.model("minilm");
//! let reply = model.infer().input("input_ids", &ids).input("attention_mask", &mask).await?;
//! let embedding: Vec<f32> = reply.get("embedding")?.to_vec()?;
//! # Ok(()) }
//! ```

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::future::BoxFuture;
use telegpu_graph::{HostTensor, Result};
pub use telegpu_proto::inference::Inference;
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::inference::{InferenceCall, ModelInferRequest};
use telegpu_proto::v1::model_service_client::ModelServiceClient;
use telegpu_proto::v1::{ListModelsRequest, LoadModelRequest, UnloadModelRequest};
pub use telegpu_proto::v1::{ModelInfo, ModelState, ModelTensor, ModelTrial, TrialKind, TrialVerdict};

use crate::connection::{Channel, PATIENCE};
use crate::{Connection, spin};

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
        let shared = Arc::new(Shared { connection: self.clone().for_any_server(), was_quick: true.into() });
        ServedModel { shared, name: name.into(), version: None, spin: spin::default_limit() }
    }
}

/// The size of its replies is not limited, since they grow with the models' inputs and outputs.
fn service(channel: Channel) -> ModelServiceClient<Channel> {
    ModelServiceClient::new(channel).max_decoding_message_size(usize::MAX)
}

/// A model on a server. Any number of tasks may call it at once, and the server batches them if it may.
#[derive(Clone, Debug)]
pub struct ServedModel {
    shared: Arc<Shared>,
    name: String,
    version: Option<u64>,
    spin: Duration,
}

/// What the clones of a model and their requests have in common.
#[derive(Debug)]
struct Shared {
    connection: Connection,
    /// Whether the last reply came within the spin limit, so that polling for the next is worth it.
    was_quick: AtomicBool,
}

impl ServedModel {
    /// Makes calls fail rather than run any other version. By default, the highest that is served runs.
    pub fn version(self, version: u64) -> Self {
        Self { version: Some(version), ..self }
    }

    /// Sets how long to poll for a reply, as [`Options::spin`](crate::Options::spin) does for a lease.
    pub fn spin(self, limit: Duration) -> Self {
        Self { spin: limit, ..self }
    }

    /// Starts a request. Give it every input, and await it. If the future is dropped, the server drops the request
    /// unless it has reached the device.
    pub fn infer(&self) -> Infer {
        let version = self.version.map(|version| version.to_string()).unwrap_or_default();
        let call = InferenceCall { model: self.name.clone(), version, ..Default::default() };
        Infer { shared: self.shared.clone(), spin: self.spin, call }
    }
}

/// One request to a served model.
#[derive(Clone, Debug)]
#[must_use = "it is only sent when awaited"]
pub struct Infer {
    shared: Arc<Shared>,
    spin: Duration,
    call: InferenceCall,
}

impl Infer {
    /// Supplies an input.
    pub fn input(mut self, name: impl Into<String>, values: &HostTensor) -> Self {
        self.call.inputs.push((name.into(), values.clone()));
        self
    }

    /// Asks for this output. If none is named, all come back.
    pub fn output(mut self, name: impl Into<String>) -> Self {
        self.call.outputs.push(name.into());
        self
    }
}

impl IntoFuture for Infer {
    type Output = Result<Inference>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async move {
            let Shared { connection, was_quick } = &*self.shared;
            let call = connection.call(None, ModelInferRequest::from(self.call), async |channel, request| {
                // The client sets no limit on a reply's size, since the server has its own.
                let mut service =
                    GrpcInferenceServiceClient::new(channel).max_decoding_message_size(usize::MAX);
                service.model_infer(request).await
            });
            spin::during(call, self.spin, was_quick).await?.try_into()
        })
    }
}

//! A served model, and a request to it that has tensors.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::future::BoxFuture;
use telegpu_graph::{HostTensor, Result};
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::inference::{Inference, InferenceCall, ModelInferRequest};

use crate::{Connection, spin};

/// A model on a server. Any number of tasks may call it at once, and the server batches them if it may.
#[derive(Clone, Debug)]
pub struct ServedModel {
    shared: Arc<Shared>,
    pub(super) name: String,
    pub(super) version: Option<u64>,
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
    pub(super) fn new(connection: Connection, name: String) -> Self {
        let shared = Arc::new(Shared { connection, was_quick: true.into() });
        Self { shared, name, version: None, spin: spin::default_limit() }
    }

    pub(super) fn connection(&self) -> &Connection {
        &self.shared.connection
    }

    /// Awaits a call, and polls for its reply if the last one came quickly.
    pub(super) async fn await_reply<T>(&self, call: impl Future<Output = T>) -> T {
        spin::during(call, self.spin, &self.shared.was_quick).await
    }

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
        Infer { model: self.clone(), call }
    }
}

/// One request to a served model.
#[derive(Clone, Debug)]
#[must_use = "it is only sent when awaited"]
pub struct Infer {
    model: ServedModel,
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
            let connection = self.model.connection();
            let call = connection.call(None, ModelInferRequest::from(self.call), async |channel, request| {
                // The client sets no limit on a reply's size, since the server has its own.
                let mut service =
                    GrpcInferenceServiceClient::new(channel).max_decoding_message_size(usize::MAX);
                service.model_infer(request).await
            });
            self.model.await_reply(call).await?.try_into()
        })
    }
}

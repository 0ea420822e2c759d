//! Answers a request of the Open Inference Protocol, which has tensors.

use std::sync::Arc;
use std::time::Instant;

use telegpu_graph::{Reason, Result};
use telegpu_proto::inference::{InferenceCall, ModelInferRequest, ModelInferResponse};
use telegpu_runtime::leases::Charge;

use crate::classes::encode_with_classes;
use crate::parameters::Parameters;
use crate::requester::Requester;
use crate::served::{Served, Urgency};

impl Served {
    /// Runs one request. The returned charge keeps the reply in its user's backlog until it is dropped.
    pub async fn infer(
        self: &Arc<Self>,
        requester: &Requester,
        mut request: ModelInferRequest,
    ) -> Result<(ModelInferResponse, Arc<Charge>)> {
        let arrived = Instant::now();
        let failure = self.statistics.failure_unless_disarmed(arrived);
        let Parameters { priority, timeout, class_counts } = Parameters::of(&request)?;
        let config = &self.model.config;
        let urgency = Urgency { arrived, priority: priority.or(config.default_priority).unwrap_or(u64::MAX) };
        requester.backlog.refuse_if_full()?;
        // The raw inputs are copied, since as slices they would keep the whole message alive, and only the
        // tensors count against the backlog.
        for raw in &mut request.raw_input_contents {
            *raw = raw.to_vec().into();
        }
        let InferenceCall { inputs, outputs, .. } = request.try_into()?;
        let running = async {
            if let Some(vocabulary) = self.model.vocabulary {
                return Box::pin(self.infer_on_rows(requester, vocabulary, inputs, outputs, urgency)).await;
            }
            let inputs = self.model.check_inputs(inputs)?;
            self.call(requester, inputs, self.model.find_outputs(&outputs)?, urgency).await
        };
        let (mut inference, mut charge) = match timeout.or(config.default_timeout) {
            Some(timeout) => Box::pin(tokio::time::timeout(timeout, running)).await.map_err(|_| {
                Reason::DeadlineExceeded
                    .error(format!("the request's timeout of {timeout:?} has passed; allow more time"))
            })??,
            None => running.await?,
        };
        failure.disarm();
        if self.model.graph.has_stages() {
            charge = requester
                .backlog
                .charge(inference.outputs.iter().map(|(_, values)| values.spec().bytes()).sum());
        }
        self.model.signature.reshape_outputs(&mut inference.outputs)?;
        if class_counts.is_empty() {
            return Ok((inference.encode(self.model.name.clone()), charge));
        }
        let model = self.model.clone();
        let max_bytes = self.host.limits.max_message;
        let encode = move || encode_with_classes(&model, inference, &class_counts, max_bytes);
        let response = requester.compute(true, encode).await?;
        let bytes = response.raw_output_contents.iter().map(|bytes| bytes.len() as u64).sum();
        Ok((response, requester.backlog.charge(bytes)))
    }
}

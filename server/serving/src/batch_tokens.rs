//! Chooses how many tokens a batch of packed texts may have, where `model.toml` does not say.

use std::time::Duration;

use telegpu_graph::Result;
use telegpu_hub::SPAN;

use crate::host::Host;
use crate::layout::Extent;
use crate::model::Model;

/// A batch that is estimated at more than this gains no speed from its size, and keeps other requests waiting.
const LONGEST_BATCH: Duration = Duration::from_millis(100);

/// Takes away the buckets that would run too long on the model's device.
pub async fn fit(mut model: Model, host: &Host) -> Result<Model> {
    if !model.layout.is_packed || model.config.max_batch_tokens.is_some() {
        return Ok(model);
    }
    let scheduler = host.supervisor.place(host.devices_for(&model.config)[0])?;
    let graph = scheduler.graph(model.graph.clone(), &host.limits, host.limits.max_message).await?;
    let is_quick = |bucket: &Extent| {
        let inputs = model.layout.stand_ins(&model.graph, *bucket, 1);
        let estimate = inputs.and_then(|inputs| graph.estimate(&model.with_weights(&inputs)));
        bucket.length <= SPAN || estimate.is_ok_and(|estimate| estimate.time <= LONGEST_BATCH)
    };
    let kept = model.layout.buckets().into_iter().take_while(is_quick).count();
    model.layout.batch_sizes.truncate(kept);
    model.layout.lengths.truncate(kept);
    model.signature.max_batch_size = model.layout.max_batch_size().unwrap_or(1);
    Ok(model)
}

//! One form of a model on a device, for as long as its trials take.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use telegpu_graph::{HostTensor, Reason, Result};
use telegpu_runtime::scheduler::{Caller, Copies, Scheduler};

use super::samples;
use super::samples::FloatRange;
use crate::host::Host;
use crate::layout::Extent;
use crate::model::Model;
use crate::packing::{pack, unpack};
use crate::replica::{Replica, Shape, is_overflow};

const SHORT_LENGTH: u64 = 8;
/// The length of a long trial request, for a model without `[padding]`.
const LONG_LENGTH: u64 = 512;
/// A trial uses a shorter length if one run would be estimated above this, or would move more than `MOST_BYTES`.
const LONGEST_RUN: Duration = Duration::from_secs(5);
const MOST_BYTES: u64 = 256 << 20;

/// Runs a model's trial requests on a device. Dropping it frees the model's weights and plans.
pub struct Runner {
    pub model: Arc<Model>,
    replica: Replica,
    host: Arc<Host>,
}

/// A request of one row, with what it gave when it ran alone and unpadded.
pub struct Case {
    pub length: u64,
    pub inputs: Vec<HostTensor>,
    pub outputs: Vec<HostTensor>,
}

impl Runner {
    pub async fn start(model: Arc<Model>, scheduler: &Arc<Scheduler>, host: &Arc<Host>) -> Result<Self> {
        let replica = Replica::upload(&model, scheduler.clone(), host).await?;
        Ok(Self { model, replica, host: host.clone() })
    }

    pub fn short_length(&self) -> u64 {
        if self.can_afford(1, SHORT_LENGTH, LONGEST_RUN) { SHORT_LENGTH } else { self.model.sequence.short }
    }

    /// Returns the length of a long trial request: the longest padded length, or else 512, halved until it is
    /// affordable.
    pub fn long_length(&self) -> u64 {
        let sequence = &self.model.sequence;
        let padding = self.model.config.padding.as_ref();
        let wanted = padding.and_then(|padding| padding.lengths.last().copied()).unwrap_or(LONG_LENGTH);
        let longest = wanted.min(sequence.longest.unwrap_or(wanted));
        let mut lengths = std::iter::successors(Some(longest), |&length| (length > 1).then_some(length / 2));
        lengths.find(|&length| self.can_afford(1, length, LONGEST_RUN)).unwrap_or(sequence.short)
    }

    /// Returns whether the model takes a batch of this size, and is estimated to finish it within `time`.
    pub fn can_afford(&self, rows: u64, length: u64, time: Duration) -> bool {
        let sequence = &self.model.sequence;
        let shape =
            sequence.stand_ins(&self.model.graph, length).and_then(|inputs| self.replica.shape(inputs));
        sequence.longest.is_none_or(|longest| length <= longest)
            && (sequence.varies() || length == 1)
            && shape.is_ok_and(|shape| {
                shape.estimate.time <= time / rows as u32 && shape.bytes() <= MOST_BYTES / rows
            })
    }

    /// Makes and runs up to `count` different requests. One that gives NaN is taken to be invalid input, and
    /// is skipped.
    pub async fn cases(&self, length: u64, count: usize, ranges: &[FloatRange]) -> Result<Vec<Case>> {
        let mut cases = Vec::new();
        let mut obstacle = Reason::InvalidTensor.error("the model gives NaN for every made-up input");
        for (seed, &range) in (0..).zip(ranges.iter().cycle().take(ranges.len() * count)) {
            let inputs = samples::request(&self.model, length, range, seed)?;
            match self.run_plain(&inputs).await {
                Ok(outputs) if outputs.iter().any(has_nan) => {}
                Ok(outputs) => cases.push(Case { length, inputs, outputs }),
                // In f16, NaN is reported as an overflow.
                Err(error) if is_overflow(&error) => obstacle = error,
                Err(error) => return Err(error),
            }
            if cases.len() == count {
                break;
            }
        }
        if cases.is_empty() { Err(obstacle) } else { Ok(cases) }
    }

    pub async fn run_plain(&self, inputs: &[HostTensor]) -> Result<Vec<HostTensor>> {
        let own = self.model.layout.extent_of(inputs)?;
        let shape = self.replica.shape(self.model.known_inputs(inputs, own)?)?;
        self.run(&shape, inputs.iter().map(|input| vec![input.bytes().clone()]).collect()).await
    }

    /// Runs requests of one row as a served batch would be, and returns each one's outputs.
    pub async fn run_packed(
        &self,
        requests: &[&[HostTensor]],
        bucket: Extent,
    ) -> Result<Vec<Vec<HostTensor>>> {
        let layout = &self.model.layout;
        let shape = self.replica.shape(self.model.known_inputs(requests[0], bucket)?)?;
        let inputs = pack(layout, requests, &shape.inputs);
        let outputs = self.run(&shape, inputs).await?;
        let outputs_of = |(row, request): (u64, &&[HostTensor])| {
            let own = layout.extent_of(request)?;
            let ports = layout.outputs.iter().zip(&outputs);
            ports.map(|(port, whole)| unpack(port, whole, bucket, row, own)).collect()
        };
        (0..).zip(requests).map(outputs_of).collect()
    }

    async fn run(&self, shape: &Shape, inputs: Vec<Vec<Bytes>>) -> Result<Vec<HostTensor>> {
        let outputs = (0..shape.estimate.outputs.len()).collect();
        let caller = Caller::of(&self.host.server);
        let copies = Copies { inputs: inputs.into_iter().enumerate().collect(), outputs, used_rows: None };
        Ok(self.replica.run(shape, &caller, None, copies).await?.outputs)
    }
}

fn has_nan(values: &HostTensor) -> bool {
    values.iter_f64().any(f64::is_nan)
}

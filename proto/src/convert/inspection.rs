//! Converts the reply to an inspection.

use std::time::Duration;

use telegpu_graph::inspection::{Inspection, KernelSource, RunningGraph, RunningNode, WrittenNode};
use telegpu_graph::{Error, Result, TensorSpec};

use super::tensor::dtype;
use crate::v1;

impl From<Inspection> for v1::InspectGraphResponse {
    fn from(Inspection { device, written, outputs, running }: Inspection) -> Self {
        let written_node = |WrittenNode { name, op, inputs, after, result }| v1::WrittenNode {
            name,
            op,
            inputs,
            after,
            dtype: v1::DataType::from(result.dtype()).into(),
            shape: result.shape().to_vec(),
        };
        let running_node = |node: RunningNode| v1::RunningNode {
            kind: node.kind,
            kernel: node.kernel,
            grid: node.grid.to_vec(),
            block: node.block.to_vec(),
            shared_bytes: node.shared_bytes,
            after: node.after,
            origins: node.origins,
            time_ns: node.time.map(|time| time.as_nanos() as u64),
            bandwidth_share: node.bandwidth_share,
        };
        Self {
            device,
            written: written.into_iter().map(written_node).collect(),
            outputs,
            running: running.nodes.into_iter().map(running_node).collect(),
            scratch_bytes: running.scratch_bytes,
            notes: running.notes,
            sources: running
                .sources
                .into_iter()
                .map(|KernelSource { kernel, text }| v1::KernelSource { kernel, text })
                .collect(),
        }
    }
}

impl TryFrom<v1::InspectGraphResponse> for Inspection {
    type Error = Error;

    fn try_from(
        v1::InspectGraphResponse { device, written, outputs, running, scratch_bytes, sources, notes }: v1::InspectGraphResponse,
    ) -> Result<Self> {
        let written_node = |node: v1::WrittenNode| {
            let result = TensorSpec::new(dtype(node.dtype)?, node.shape)?;
            Ok(WrittenNode { name: node.name, op: node.op, inputs: node.inputs, after: node.after, result })
        };
        let running_node = |node: v1::RunningNode| RunningNode {
            kind: node.kind,
            kernel: node.kernel,
            grid: node.grid.try_into().unwrap_or_default(),
            block: node.block.try_into().unwrap_or_default(),
            shared_bytes: node.shared_bytes,
            after: node.after,
            origins: node.origins,
            time: node.time_ns.map(Duration::from_nanos),
            bandwidth_share: node.bandwidth_share,
        };
        let sources = sources
            .into_iter()
            .map(|v1::KernelSource { kernel, text }| KernelSource { kernel, text })
            .collect();
        let running = RunningGraph {
            nodes: running.into_iter().map(running_node).collect(),
            scratch_bytes,
            sources,
            notes,
        };
        Ok(Self {
            device,
            written: written.into_iter().map(written_node).collect::<Result<_>>()?,
            outputs,
            running,
        })
    }
}

use std::time::Duration;

use telegpu_graph::inspection::{Inspection, RunningGraph, RunningNode, WrittenNode};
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
        let running_node = |RunningNode { kind, kernel, grid, block, shared_bytes, after, origins, time }| {
            let time_ns = time.map(|time| time.as_nanos() as u64);
            v1::RunningNode {
                kind,
                kernel,
                grid: grid.to_vec(),
                block: block.to_vec(),
                shared_bytes,
                after,
                origins,
                time_ns,
            }
        };
        Self {
            device,
            written: written.into_iter().map(written_node).collect(),
            outputs,
            running: running.nodes.into_iter().map(running_node).collect(),
            scratch_bytes: running.scratch_bytes,
        }
    }
}

impl TryFrom<v1::InspectGraphResponse> for Inspection {
    type Error = Error;

    fn try_from(
        v1::InspectGraphResponse { device, written, outputs, running, scratch_bytes }: v1::InspectGraphResponse,
    ) -> Result<Self> {
        let written_node = |node: v1::WrittenNode| {
            let result = TensorSpec::new(dtype(node.dtype)?, node.shape)?;
            Ok(WrittenNode { name: node.name, op: node.op, inputs: node.inputs, after: node.after, result })
        };
        let running_node =
            |v1::RunningNode { kind, kernel, grid, block, shared_bytes, after, origins, time_ns }| {
                let [grid, block] = [grid, block].map(|extents| extents.try_into().unwrap_or_default());
                RunningNode {
                    kind,
                    kernel,
                    grid,
                    block,
                    shared_bytes,
                    after,
                    origins,
                    time: time_ns.map(Duration::from_nanos),
                }
            };
        let running = RunningGraph { nodes: running.into_iter().map(running_node).collect(), scratch_bytes };
        Ok(Self {
            device,
            written: written.into_iter().map(written_node).collect::<Result<_>>()?,
            outputs,
            running,
        })
    }
}

//! An inspection as JSON.

use serde_json::{Map, Value, json};
use telegpu_graph::inspection::{Inspection, RunningNode, WrittenNode};

pub fn json(inspection: &Inspection) -> Value {
    json!({
        "device": inspection.device,
        "written": Vec::from_iter(inspection.written.iter().map(written_node)),
        "outputs": inspection.outputs,
        "running": Vec::from_iter(inspection.running.nodes.iter().map(running_node)),
        "scratch_bytes": inspection.running.scratch_bytes,
        "notes": inspection.running.notes,
        "sources": Map::from_iter(inspection.running.sources.iter().map(|source| (source.kernel.clone(), json!(source.text)))),
    })
}

fn written_node(node: &WrittenNode) -> Value {
    json!({
        "name": node.name,
        "op": node.op,
        "inputs": node.inputs,
        "after": node.after,
        "dtype": node.result.dtype().name(),
        "shape": node.result.shape(),
    })
}

fn running_node(node: &RunningNode) -> Value {
    json!({
        "type": node.kind,
        "kernel": node.kernel,
        "grid": node.grid,
        "block": node.block,
        "shared_bytes": node.shared_bytes,
        "after": node.after,
        "origins": node.origins,
        "time_us": node.time.map(|time| time.as_nanos() as f64 / 1e3),
        "bandwidth_share": node.bandwidth_share,
    })
}

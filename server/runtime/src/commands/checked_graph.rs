//! Checks a new or edited graph. This is slow, so it happens before the command is admitted.

use std::sync::Arc;

use telegpu_graph::inspection::reply_bytes;
use telegpu_graph::{Attribute, Graph, GraphDef, NodeDef, Result, refuse};
use telegpu_proto::command::Command;

use crate::kernels;
use crate::leases::handles::Footprint;
use crate::leases::{Lease, keeping_turn};
use crate::scheduler::DeviceGraph;

/// Constants, kernel code and names count as one node for this many bytes, against a lease's limit on nodes.
const BYTES_PER_NODE: usize = 1024;
/// What a name or an attribute takes in memory, beyond its own bytes.
const BYTES_PER_ITEM: usize = 64;

pub struct CheckedGraph {
    pub definition: Arc<GraphDef>,
    /// The worker already has this graph, and forgets it if the command is refused.
    pub device: Arc<DeviceGraph>,
    pub footprint: Footprint,
    /// The definition that an edit started from, which shows whether another edit came in between.
    pub base: Arc<GraphDef>,
}

/// Estimates a graph's host memory, measured in nodes.
fn weight_of(definition: &GraphDef) -> u64 {
    let bulk = definition.nodes.iter().map(memory_of).sum::<usize>() + memory_of_names(&definition.outputs);
    definition.node_count().max(bulk / BYTES_PER_NODE).max(definition.inputs.len()) as u64
}

fn memory_of(node: &NodeDef) -> usize {
    let bytes = |attribute: &Attribute| match attribute {
        Attribute::Tensor(tensor) => tensor.bytes().len(),
        Attribute::Text(text) => text.len(),
        Attribute::Ints(values) => 8 * values.len(),
        Attribute::Floats(values) => 8 * values.len(),
        Attribute::Texts(texts) => memory_of_names(texts),
        _ => 0,
    };
    let attributes: usize = node.attributes.values().map(|value| BYTES_PER_ITEM + bytes(value)).sum();
    node.name.len() + attributes + memory_of_names(&node.inputs) + memory_of_names(&node.after)
}

fn memory_of_names(names: &[String]) -> usize {
    names.iter().map(|name| BYTES_PER_ITEM + name.len()).sum()
}

impl Lease {
    /// Checks and links the graph that a command creates or edits. Returns `None` if the command has no new graph.
    pub(crate) async fn check_graph(&self, command: &Command) -> Result<Option<CheckedGraph>> {
        let (base, definition, held_nodes) = match command {
            Command::CreateGraph { definition, .. } => (definition.clone(), definition.clone(), 0),
            Command::EditGraph { graph, edits, .. } if !edits.is_empty() => {
                let (base, held_nodes) = self
                    .handles
                    .lock()
                    .graphs
                    .get(*graph)
                    .map(|kept| (kept.definition.clone(), kept.footprint.nodes))?;
                let edited = Arc::new(base.edited(edits)?);
                (base, edited, held_nodes)
            }
            _ => return Ok(None),
        };
        check_counts(&definition, self.limits.max_nodes.get())?;
        // A graph that would find no room is refused before it costs a check here, or any memory in the worker.
        let nodes = weight_of(&definition);
        self.handles_for_command().check_node_room(nodes.saturating_sub(held_nodes), &self.limits)?;
        let mut graph = Graph::check(&definition)?;
        let footprint = Footprint { nodes, inspection_bytes: reply_bytes(&definition, &graph) };
        kernels::link(&mut graph, self.kernels.as_ref(), &self.user, &self.scheduler).await?;
        let device =
            keeping_turn(self.scheduler.graph(Arc::new(graph), &self.limits, self.max_reply_bytes)).await?;
        Ok(Some(CheckedGraph { definition, device, footprint, base }))
    }
}

fn check_counts(definition: &GraphDef, max_nodes: usize) -> Result<()> {
    for (count, what) in [
        (definition.node_count(), "nodes"),
        (definition.inputs.len(), "inputs"),
        (definition.outputs.len(), "outputs"),
    ] {
        if count > max_nodes {
            refuse!(
                LimitExceeded,
                "the graph has {count} {what} and the limit is {max_nodes}; split it into several"
            );
        }
    }
    Ok(())
}

//! The slow part of making or editing a graph, which happens before the command takes its place.

use std::sync::Arc;

use telegpu_graph::{Attribute, Edit, Error, Graph, GraphDef, Result, refuse};
use telegpu_proto::command::Command;

use super::Lease;
use crate::kernels;

/// Checking more nodes than this would hold up the thread's other connections.
const LARGE_GRAPH_NODES: usize = 256;
/// Constants and kernel code count against a lease's nodes at this rate.
const BYTES_PER_NODE: usize = 1024;

pub struct Blueprint {
    pub definition: Arc<GraphDef>,
    pub graph: Arc<Graph>,
    /// For an edit: the definition that it started from.
    pub base: Arc<GraphDef>,
}

impl Blueprint {
    /// Roughly its host memory, in nodes.
    pub fn weight(&self) -> usize {
        let bytes = |attribute: &Attribute| match attribute {
            Attribute::Tensor(tensor) => tensor.bytes().len(),
            Attribute::Text(text) => text.len(),
            Attribute::Ints(values) => 8 * values.len(),
            Attribute::Floats(values) => 8 * values.len(),
            Attribute::Texts(texts) => 64 * texts.len(),
            Attribute::Int(_) | Attribute::Float(_) => 0,
        };
        let nodes = self.definition.nodes.iter();
        let bulk: usize = nodes
            .map(|node| {
                node.attributes.values().map(bytes).sum::<usize>()
                    + 64 * (node.inputs.len() + node.after.len())
            })
            .sum();
        self.graph.nodes().len().max(bulk / BYTES_PER_NODE).max(self.graph.inputs().len())
    }
}

impl Lease {
    /// `None` for a command that brings no new graph.
    pub(super) async fn blueprint(&self, command: &Command) -> Result<Option<Blueprint>> {
        let (base, edits) = match command {
            Command::CreateGraph { definition, .. } => (definition.clone(), Arc::default()),
            Command::EditGraph { graph, edits, .. } if !edits.is_empty() => {
                (self.definition_of(*graph)?, edits.clone())
            }
            _ => return Ok(None),
        };
        let is_large = base.nodes.len() + edits.len() > LARGE_GRAPH_NODES
            || edits.iter().any(|edit| matches!(edit, Edit::Compose { .. }));
        let (start, max_nodes) = (base.clone(), self.limits.max_nodes.get());
        let check = move || check(start, &edits, max_nodes);
        let (definition, mut graph) = if is_large { off_thread(check).await } else { check() }?;
        kernels::link(&mut graph, self.kernels.as_ref(), &self.user, &self.scheduler).await?;
        Ok(Some(Blueprint { definition, graph: Arc::new(graph), base }))
    }
}

pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(Error::internal)?
}

fn check(base: Arc<GraphDef>, edits: &[Edit], max_nodes: usize) -> Result<(Arc<GraphDef>, Graph)> {
    let definition = if edits.is_empty() { base } else { Arc::new(base.edited(edits)?) };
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
    Graph::check(&definition).map(|graph| (definition, graph))
}

//! Edits a graph on the server, by its nodes' names.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use telegpu_graph::inspection::Edited;
use telegpu_graph::{Attribute, Edit, GraphDef, NodeDef, Result};
use telegpu_proto::command::Reply;
use telegpu_proto::v1::EditGraphRequest;
use telegpu_proto::v1::command::Kind;

use super::{Graph, RemoteGraph, Version, handles};
use crate::Tensor;
use crate::commands::Purpose;
use crate::pending::unexpected_reply;

/// Changes that take effect together, or not at all. Await it to make them, and to hear whether the
/// instance on the device was updated in place.
#[derive(Debug)]
#[must_use = "nothing changes until the edit is awaited"]
pub struct Editor {
    graph: Graph,
    edits: Vec<Edit>,
    bindings: HashMap<String, Tensor>,
}

impl Editor {
    pub(super) fn new(graph: Graph) -> Self {
        Self { graph, edits: Vec::new(), bindings: HashMap::new() }
    }

    fn push_edit(mut self, edit: Edit) -> Self {
        self.edits.push(edit);
        self
    }

    /// Makes `later` wait for `earlier`.
    pub fn add_edge(self, earlier: &str, later: &str) -> Self {
        self.push_edit(Edit::AddEdge { earlier: earlier.into(), later: later.into() })
    }

    /// Removes an edge that orders two nodes.
    pub fn remove_edge(self, earlier: &str, later: &str) -> Self {
        self.push_edit(Edit::RemoveEdge { earlier: earlier.into(), later: later.into() })
    }

    /// Adds a node under a name that is not in use.
    pub fn add_node(self, node: NodeDef) -> Self {
        self.push_edit(Edit::AddNode(node))
    }

    /// Replaces the node of the same name. Its ordering edges stay.
    pub fn replace_node(self, node: NodeDef) -> Self {
        self.push_edit(Edit::ReplaceNode(node))
    }

    /// Removes a node that nothing reads any more.
    pub fn remove_node(self, name: &str) -> Self {
        self.push_edit(Edit::RemoveNode(name.into()))
    }

    /// Changes a scalar, such as a GEMM's `alpha` or a constant's `value`, or any other attribute.
    pub fn set(self, node: &str, attribute: &str, value: impl Into<Attribute>) -> Self {
        self.push_edit(Edit::SetAttribute { node: node.into(), name: attribute.into(), value: value.into() })
    }

    /// Makes these values the outputs, in place of the present ones.
    pub fn set_outputs(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.push_edit(Edit::SetOutputs(names.into_iter().map(Into::into).collect()))
    }

    /// Adds a copy of another graph, with `prefix/` before each name. Its outputs become outputs.
    /// Each connection feeds one of its inputs with a value of this graph, and the rest become inputs.
    pub fn compose<'a>(
        self,
        prefix: &str,
        graph: &GraphDef,
        connections: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        let connections =
            connections.into_iter().map(|(input, value)| (input.into(), value.into())).collect();
        self.push_edit(Edit::Compose { prefix: prefix.into(), graph: graph.clone(), connections })
    }

    /// Binds an input to a tensor, in place of any other.
    pub fn bind(mut self, input: &str, tensor: &Tensor) -> Self {
        self.bindings.insert(input.into(), tensor.clone());
        self
    }

    fn start(self) -> Result<impl Future<Output = Result<Edited>>> {
        let RemoteGraph { lease, handle, version, .. } = &*self.graph.0;
        let (ticket, old, new) = {
            let mut version = version.lock();
            let bindings = version.bindings.clone().into_iter().chain(self.bindings.clone()).collect();
            let new = Version::check(version.definition.edited(&self.edits)?, bindings)?;
            let edits = self.edits.iter().map(Into::into).collect();
            let bindings = handles(lease, &self.bindings)?;
            let request = EditGraphRequest { handle: *handle, edits, bindings, ..Default::default() };
            let ticket = lease.commands.submit(Kind::EditGraph(request), Purpose::Lasting)?;
            (ticket, std::mem::replace(&mut *version, new.clone()), new)
        };
        // This runs as a task of its own, so that a refusal is taken back even if nobody waits for it.
        let settled = tokio::spawn(async move {
            let outcome = ticket.wait().await;
            let mut version = self.graph.0.version.lock();
            if outcome.is_err() && Arc::ptr_eq(&version, &new) {
                *version = old;
            }
            outcome
        });
        Ok(async {
            match settled.await.map_err(|_| unexpected_reply())?? {
                Reply::Edited(edited) => Ok(edited),
                _ => Err(unexpected_reply()),
            }
        })
    }
}

impl IntoFuture for Editor {
    type Output = Result<Edited>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let lease = self.graph.0.lease.clone();
        Box::pin(async move { lease.within(lease.call(0, || self.start())).await })
    }
}

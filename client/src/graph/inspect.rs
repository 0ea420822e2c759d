//! Asks the server to describe and profile a graph.

use std::collections::HashMap;

use futures_util::future::BoxFuture;
use telegpu_graph::Result;
use telegpu_graph::inspection::Inspection;
use telegpu_proto::command::Reply;
use telegpu_proto::v1::InspectGraphRequest;
use telegpu_proto::v1::command::Kind;

use super::{Graph, RemoteGraph};
use crate::commands::Purpose;
use crate::pending::unexpected_reply;
use crate::{Operand, Pending};

/// A request to describe a graph for one set of shapes. It changes no tensor: state, and inputs that
/// are neither given nor bound, are replaced by zeros.
#[derive(Debug)]
#[must_use = "nothing is sent until it is awaited"]
pub struct Inspector {
    graph: Graph,
    inputs: HashMap<String, Operand>,
    dims: HashMap<String, u64>,
    profile: bool,
}

impl Inspector {
    pub(super) fn new(graph: Graph) -> Self {
        Self { graph, inputs: HashMap::new(), dims: HashMap::new(), profile: false }
    }

    /// Supplies an input's values, which are needed if the input decides a shape.
    pub fn input(mut self, name: impl Into<String>, tensor: impl Into<Operand>) -> Self {
        self.inputs.insert(name.into(), tensor.into());
        self
    }

    /// Sets a symbolic dimension that no input decides. Such a dimension is otherwise 1.
    pub fn dim(mut self, name: impl Into<String>, extent: u64) -> Self {
        self.dims.insert(name.into(), extent);
        self
    }

    /// Also runs and times each node by itself.
    pub fn profile(mut self, profiles: bool) -> Self {
        self.profile = profiles;
        self
    }

    fn start(self) -> Result<Pending<Inspection>> {
        let RemoteGraph { lease, handle, .. } = &*self.graph.0;
        let (names, mut operands): (Vec<_>, Vec<_>) = self.inputs.into_iter().unzip();
        let inputs = names.into_iter().zip(Operand::encode_all(&mut operands, lease)?).collect();
        let request = InspectGraphRequest {
            handle: *handle,
            inputs,
            dims: self.dims,
            profile: self.profile,
            ..Default::default()
        };
        let ticket = lease.commands.submit(Kind::InspectGraph(request), Purpose::Call)?;
        Ok(Pending::new(lease.clone(), ticket, async |reply| match reply {
            Reply::Inspection(inspection) => Ok(*inspection),
            _ => Err(unexpected_reply()),
        }))
    }
}

impl IntoFuture for Inspector {
    type Output = Result<Inspection>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let lease = self.graph.0.lease.clone();
        Box::pin(async move { lease.call(Operand::host_bytes(self.inputs.values()), || self.start()).await })
    }
}

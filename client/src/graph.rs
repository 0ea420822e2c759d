//! Graphs on the server, and their launches.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use telegpu_graph::{GraphDef, HostTensor, Quoted, Reason, Result, TensorSpec, quoted_list, refuse};
use telegpu_proto::command::{Reply, RunReport};
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::{CreateGraphRequest, FreeGraphRequest, LaunchGraphRequest};

use crate::commands::Ticket;
use crate::lease::Lease;
use crate::pending::unexpected_reply;
use crate::{Operand, Pending, Tensor};

/// A graph on the server. It is freed when its last clone is dropped; queued launches still run.
#[derive(Clone)]
pub struct Graph(Arc<Created>);

struct Created {
    lease: Arc<Lease>,
    handle: u64,
    checked: telegpu_graph::Graph,
    origin: Ticket,
}

impl Graph {
    pub(crate) fn create(lease: Arc<Lease>, definition: &GraphDef) -> Result<Self> {
        let (checked, handle) = (telegpu_graph::Graph::check(definition)?, lease.new_handle());
        let request = CreateGraphRequest { handle, graph: Some(definition.into()), ..Default::default() };
        let origin = lease.commands.submit(Kind::CreateGraph(request))?;
        Ok(Self(Arc::new(Created { lease, handle, checked, origin })))
    }

    /// Waits until the server has taken the graph, and gives its error, if any.
    pub async fn ready(&self) -> Result<()> {
        self.0.origin.wait().await.map(drop)
    }

    pub fn launch(&self) -> Launch {
        Launch { graph: self.clone(), inputs: HashMap::new(), outputs: HashMap::new(), times: 1 }
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        // This fails only if the lease has ended, and the graph with it.
        drop(
            self.lease
                .commands
                .submit(Kind::FreeGraph(FreeGraphRequest { handle: self.handle, ..Default::default() })),
        );
    }
}

/// A launch, being put together. Await it to get its outputs here.
#[must_use = "nothing is sent until the launch is awaited or submitted"]
pub struct Launch {
    graph: Graph,
    inputs: HashMap<String, Operand>,
    outputs: HashMap<String, Tensor>,
    times: u32,
}

/// A finished launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// The outputs that did not stay on the device.
    pub tensors: HashMap<String, HostTensor>,
    pub run: RunReport,
}

impl Outputs {
    pub fn get(&self, name: &str) -> Result<&HostTensor> {
        self.tensors.get(name).ok_or_else(|| {
            let here = quoted_list(self.tensors.keys().map(String::as_str));
            Reason::InvalidRequest.error(format!("no output {} came back; these did: {here}", Quoted(name)))
        })
    }
}

impl Launch {
    pub fn input(mut self, name: impl Into<String>, tensor: impl Into<Operand>) -> Self {
        self.inputs.insert(name.into(), tensor.into());
        self
    }

    /// Writes an output over a tensor of its type and shape, which may be an input, instead of sending it back.
    pub fn output(mut self, name: impl Into<String>, tensor: &Tensor) -> Self {
        self.outputs.insert(name.into(), tensor.clone());
        self
    }

    /// Runs the graph this many times, one after another.
    pub fn repeat(mut self, times: u32) -> Self {
        self.times = times;
        self
    }

    /// Queues the launch, and the download of the outputs that were given no tensor.
    pub fn submit(self) -> Result<Pending<Outputs>> {
        let (lease, writes_tensors) = (self.graph.0.lease.clone(), !self.outputs.is_empty());
        let mut room = lease.inline_room();
        let (ticket, large) = self.send(|spec| !room.take(spec))?;
        let downloads = large
            .into_iter()
            .map(|(name, tensor)| Ok((name, tensor.start_download()?)))
            .collect::<Result<Vec<_>>>()?;
        let pending = Pending::new(lease, ticket, async |reply| {
            let Reply::Launch { outputs: mut tensors, run } = reply else { return Err(unexpected_reply()) };
            for (name, download) in downloads {
                tensors.insert(name, download.await?);
            }
            Ok(Outputs { tensors, run })
        });
        Ok(pending.outliving_drop(writes_tensors))
    }

    /// Queues the launch, and makes a tensor on the device for each output that was given none.
    pub fn resident(self) -> Result<HashMap<String, Tensor>> {
        Ok(self.send(|_| true)?.1)
    }

    /// Returns the new tensors for the outputs that `stays` picks.
    fn send(self, mut stays: impl FnMut(&TensorSpec) -> bool) -> Result<(Ticket, HashMap<String, Tensor>)> {
        let Created { lease, handle, checked, .. } = &*self.graph.0;
        if self.times == 0 {
            refuse!(InvalidRequest, "the repeat count is 0; a launch runs at least once");
        }
        let (mut inputs, targets) =
            (checked.arrange_inputs(self.inputs)?, checked.arrange_outputs(self.outputs)?);
        let specs =
            checked.value_specs(&inputs.iter().map(|input| input.spec().clone()).collect::<Vec<_>>())?;

        let (mut output_handles, mut made) = (HashMap::new(), Vec::new());
        for (&value, target) in checked.outputs().iter().zip(&targets) {
            let (name, spec) = (checked.name(value), &specs[value]);
            let output = match target {
                Some(tensor) => tensor
                    .handle_for(lease, spec)
                    .map_err(|error| error.within(format_args!("output {}", Quoted(name))))?,
                None if stays(spec) => lease.new_handle(),
                None => continue,
            };
            made.extend(target.is_none().then_some((name, output, spec)));
            output_handles.insert(name.to_owned(), output);
        }
        let names = checked.inputs().iter().map(|input| input.name.clone());
        let ticket = lease.commands.submit(Kind::LaunchGraph(LaunchGraphRequest {
            handle: *handle,
            inputs: names.zip(Operand::encode_all(&mut inputs, lease)?).collect(),
            output_handles,
            repeat_count: self.times,
            ..Default::default()
        }))?;
        let made = made.into_iter().map(|(name, handle, spec)| {
            (name.to_owned(), Tensor::new(lease, handle, spec.clone(), ticket.clone()))
        });
        Ok((ticket.clone(), made.collect()))
    }
}

impl IntoFuture for Launch {
    type Output = Result<Outputs>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.submit()?.await })
    }
}

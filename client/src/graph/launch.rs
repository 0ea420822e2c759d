//! Builds and submits a launch of a graph.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use telegpu_graph::{HostTensor, Quoted, Reason, Result, TensorSpec, quoted_list, refuse};
use telegpu_proto::command::{Reply, RunReport};
use telegpu_proto::v1::LaunchGraphRequest;
use telegpu_proto::v1::command::Kind;

use super::prepared::Arguments;
use super::{Graph, RemoteGraph, Version};
use crate::commands::{Payload, Purpose, Ticket};
use crate::pending::unexpected_reply;
use crate::{Operand, Pending, Tensor};

/// A launch, being put together. Await it to get its outputs here.
#[derive(Debug)]
#[must_use = "nothing is sent until the launch is awaited or submitted"]
pub struct Launch {
    graph: Graph,
    arguments: Arguments,
}

/// A finished launch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outputs {
    /// The outputs that did not stay on the device.
    pub tensors: HashMap<String, HostTensor>,
    /// Where it ran, and for how long.
    pub run: RunReport,
}

impl Outputs {
    /// Returns an output that came back, or an error that lists those that did.
    pub fn get(&self, name: &str) -> Result<&HostTensor> {
        self.tensors.get(name).ok_or_else(|| {
            let here = quoted_list(self.tensors.keys().map(String::as_str));
            Reason::InvalidRequest.error(format!("no output {} came back; these did: {here}", Quoted(name)))
        })
    }
}

impl Launch {
    pub(super) fn new(graph: Graph) -> Self {
        Self { graph, arguments: Arguments { inputs: Vec::new(), outputs: Vec::new(), times: 1 } }
    }

    /// Supplies an input. If the input is bound, this takes the bound tensor's place for this launch alone.
    pub fn input(mut self, name: impl Into<String>, tensor: impl Into<Operand>) -> Self {
        self.arguments.inputs.push((name.into(), tensor.into()));
        self
    }

    /// Writes an output over a tensor of its type and shape, which may be an input, instead of sending it back.
    pub fn output(mut self, name: impl Into<String>, tensor: &Tensor) -> Self {
        self.arguments.outputs.push((name.into(), tensor.clone()));
        self
    }

    /// Runs the graph this many times, one after another.
    pub fn repeat(mut self, times: u32) -> Self {
        self.arguments.times = times;
        self
    }

    /// Queues the launch, and the download of the outputs that were given no tensor.
    pub fn submit(self) -> Result<Pending<Outputs>> {
        self.graph.0.lease.commands.check_room(self.host_bytes())?;
        self.start()
    }

    fn host_bytes(&self) -> u64 {
        Operand::host_bytes(self.arguments.inputs.iter().map(|(_, operand)| operand))
    }

    fn start(self) -> Result<Pending<Outputs>> {
        let lease = self.graph.0.lease.clone();
        let mut room = lease.inline_room();
        let purpose = self.purpose(self.arguments.outputs.is_empty());
        let (ticket, large) = self.send(purpose, |spec| !room.take(spec))?;
        let downloads = large
            .into_iter()
            .map(|(name, tensor)| Ok((name, tensor.queue_download(None)?)))
            .collect::<Result<Vec<_>>>()?;
        let pending = Pending::new(lease, ticket, async |reply| {
            let Reply::Launch { outputs: mut tensors, run } = reply else { return Err(unexpected_reply()) };
            for (name, download) in downloads {
                tensors.insert(name, download.await?);
            }
            Ok(Outputs { tensors, run })
        });
        Ok(pending.outliving_drop(purpose != Purpose::Call))
    }

    /// Queues the launch, and makes a tensor on the device for each output that was given none.
    pub fn resident(self) -> Result<HashMap<String, Tensor>> {
        self.graph.0.lease.commands.check_room(self.host_bytes())?;
        self.check_can_stay()?;
        let purpose = self.purpose(false);
        Ok(self.send(purpose, |_| true)?.1)
    }

    fn check_can_stay(&self) -> Result<()> {
        let checked = &self.graph.0.version.lock().checked;
        (0..checked.outputs().len()).try_for_each(|output| checked.check_can_stay(output))
    }

    fn purpose(&self, all_comes_back: bool) -> Purpose {
        match self.graph.0.version.lock().checked.states() {
            [] if all_comes_back => Purpose::Call,
            [] => Purpose::Write,
            _ => Purpose::Lasting,
        }
    }

    /// Queues the launch. Outputs that were given no tensor stay on the device if `stays` picks them, and
    /// their new tensors are returned.
    fn send(
        self,
        purpose: Purpose,
        stays: impl FnMut(&TensorSpec) -> bool,
    ) -> Result<(Ticket, HashMap<String, Tensor>)> {
        let Self { graph, mut arguments } = self;
        let RemoteGraph { lease, version, .. } = &*graph.0;
        let version = version.lock();
        let prepared = version.prepared.lock().find(&arguments, lease);
        let (payload, new_outputs) = match prepared {
            Some(payload) => (payload, Vec::new()),
            None => prepare(&graph.0, &version, &mut arguments, stays)?,
        };
        let ticket = lease.commands.submit(payload, purpose)?;
        let states = states(&version, &arguments.inputs);
        for tensor in arguments.outputs.iter().map(|(_, tensor)| tensor).chain(states) {
            tensor.note_write(&ticket);
        }
        let made = new_outputs
            .into_iter()
            .map(|NewOutput { name, handle, spec }| (name, Tensor::new(lease, handle, spec, ticket.clone())));
        let made = made.collect();
        Ok((ticket, made))
    }
}

/// Returns the state that holds the error if a launch with these inputs fails.
fn states<'a>(version: &'a Version, inputs: &'a [(String, Operand)]) -> Vec<&'a Tensor> {
    let checked = &version.checked;
    if checked.states().is_empty() {
        return Vec::new();
    }
    let given: HashMap<_, _> = inputs.iter().map(|(name, operand)| (name.as_str(), operand)).collect();
    let tensor_of =
        |name| given.get(name).map_or_else(|| version.bindings.get(name), |given| given.on_device());
    checked.unspared_states().iter().filter_map(|&state| tensor_of(checked.name(state))).collect()
}

/// An output that stays on the device, in a tensor that the launch makes.
struct NewOutput {
    name: String,
    handle: u64,
    spec: TensorSpec,
}

/// Checks and encodes a launch. One whose tensors are all on the device already is kept for its repeats.
fn prepare(
    graph: &RemoteGraph,
    version: &Version,
    arguments: &mut Arguments,
    mut stays: impl FnMut(&TensorSpec) -> bool,
) -> Result<(Payload, Vec<NewOutput>)> {
    let RemoteGraph { lease, handle, .. } = graph;
    let checked = &version.checked;
    if arguments.times == 0 {
        refuse!(InvalidRequest, "the repeat count is 0; a launch runs at least once");
    }
    let targets = checked.arrange_outputs(arguments.outputs.iter().map(|(name, tensor)| (name, tensor)))?;
    let key = if targets.iter().all(Option::is_some) { arguments.key(lease) } else { None };
    // Of two inputs with one name, the later counts.
    arguments.inputs.reverse();
    arguments.inputs.sort_by(|(left, _), (right, _)| left.cmp(right));
    arguments.inputs.dedup_by(|(left, _), (right, _)| left == right);
    let specs = output_specs(version, arguments)?;

    let mut request =
        LaunchGraphRequest { handle: *handle, repeat_count: arguments.times, ..Default::default() };
    let mut new_outputs = Vec::new();
    for (output, ((name, spec), target)) in checked.output_names().zip(&*specs).zip(targets).enumerate() {
        let handle = match target {
            None if checked.is_shaped_by_data(checked.outputs()[output]) => continue,
            Some(tensor) => {
                checked.check_can_stay(output)?;
                tensor
                    .handle_for(lease, spec)
                    .map_err(|error| error.within(format_args!("output {}", Quoted(name))))?
            }
            None if stays(spec) => lease.new_handle(),
            None => continue,
        };
        if target.is_none() {
            new_outputs.push(NewOutput { name: name.to_owned(), handle, spec: spec.clone() });
        }
        request = request.with_output(name, handle);
    }
    let operands = Operand::encode_all(arguments.inputs.iter_mut().map(|(_, operand)| operand), lease)?;
    for ((name, _), operand) in arguments.inputs.iter().zip(operands) {
        request = request.with_input(name, operand);
    }
    let payload = Payload::from(Kind::LaunchGraph(request));
    if let Some(key) = key {
        version.prepared.lock().keep(key, &payload);
    }
    Ok((payload, new_outputs))
}

/// Checks the inputs against the graph, and returns the type and shape of each output.
fn output_specs(version: &Version, arguments: &Arguments) -> Result<Arc<[TensorSpec]>> {
    let checked = &version.checked;
    let bound = version.bindings.iter().map(|(name, tensor)| (name, (tensor.spec(), Some(tensor), None)));
    let given = arguments.inputs.iter();
    let given = given.map(|(name, operand)| (name, (operand.spec(), operand.on_device(), operand.on_host())));
    let inputs = checked.arrange_inputs(bound.chain(given))?;
    // A launch that the server refuses leaves its error in its state and its donated inputs, so this is checked here too.
    let outputs = arguments.outputs.iter().map(|(_, tensor)| tensor.identity());
    checked.check_overwritten(|input| inputs[input].1.map(Tensor::identity), outputs, arguments.times)?;
    let known =
        inputs.iter().enumerate().map(|(input, &(spec, _, values))| checked.known_input(input, spec, values));
    version.output_specs(known.collect::<Result<_>>()?)
}

impl IntoFuture for Launch {
    type Output = Result<Outputs>;
    type IntoFuture = BoxFuture<'static, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        let lease = self.graph.0.lease.clone();
        Box::pin(async move { lease.call(self.host_bytes(), || self.start()).await })
    }
}

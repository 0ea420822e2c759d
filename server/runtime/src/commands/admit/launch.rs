//! Admits a GEMM or a graph's launch. They differ only in how their operands are named.

use std::ops::ControlFlow;
use std::sync::Arc;

use telegpu_graph::ops::Gemm;
use telegpu_graph::{Graph, Known, Quoted, Reason, Result, TensorSpec, refuse};
use telegpu_proto::command::{Handle, Operand};

use super::{Admission, JOB_BYTES_PER_TENSOR, Repeatable, WorkOrEstimate};
use crate::commands::job::Work;
use crate::leases::prepared::{GraphVersion, PreparedCommand, TensorUse};
use crate::scheduler::{Copies, DeviceTensor, Estimate, Launch, Program};

impl Admission<'_> {
    pub(super) fn gemm(
        &mut self,
        gemm: Gemm,
        operands: Vec<Operand>,
        output: Option<Handle>,
    ) -> Result<Work> {
        let estimate = self.scheduler.estimate_gemm(gemm, &self.specs_of(&operands)?)?;
        self.launch(Program::Gemm(gemm), None, operands, vec![output], &estimate, 1)
    }

    pub(crate) fn launch_graph(
        &mut self,
        handle: Handle,
        inputs: &[(String, Operand)],
        outputs: &[(String, Handle)],
        times: u32,
    ) -> Result<WorkOrEstimate> {
        let kept = self.handles.graphs.get(handle)?;
        let device = kept.device.clone();
        let is_large = kept.is_large();
        let version = kept.version(handle);
        let inputs = inputs.iter().map(|(name, operand)| (name, operand));
        let inputs = device.graph.arrange_inputs(kept.with_bindings(inputs))?;
        let outputs = device.graph.arrange_outputs(outputs.iter().map(|(name, handle)| (name, *handle)))?;
        device.graph.check_overwritten(
            |input| resident(&inputs[input]),
            outputs.iter().flatten().copied(),
            times,
        )?;
        if device.graph.has_stages() {
            check_stages(&device.graph, &inputs, &outputs, times)?;
            // Only the data says how large the reply is, so it counts as the largest that there can be.
            self.host_bytes += self.max_reply_bytes;
        }
        let specs = self.specs_of(&inputs)?;
        let known = specs
            .iter()
            .zip(&inputs)
            .enumerate()
            .map(|(input, (spec, operand))| device.graph.known_input(input, spec, operand.inline()));
        let known: Vec<Known> = known.collect::<Result<_>>()?;
        let Some(estimate) = self.estimate(&device, &known, is_large)? else {
            return Ok(ControlFlow::Break((device, known)));
        };
        let work =
            self.launch(Program::Graph(device, known), Some(version), inputs, outputs, &estimate, times)?;
        self.place.read(&mut self.handles.graphs.get(handle)?.hazards);
        Ok(ControlFlow::Continue(work))
    }

    fn launch(
        &mut self,
        program: Program,
        graph: Option<GraphVersion>,
        operands: Vec<Operand>,
        targets: Vec<Option<Handle>>,
        estimate: &Estimate,
        times: u32,
    ) -> Result<Work> {
        let inline_results = estimate.outputs.iter().zip(&targets).filter(|(_, target)| target.is_none());
        self.reply_with(
            inline_results.map(|(spec, _)| spec),
            "give it an output handle, and use BeginDownload",
        )?;
        self.check_targets(&targets)?;
        self.scratch_bytes = estimate.scratch_bytes;
        self.host_bytes += JOB_BYTES_PER_TENSOR * (operands.len() + targets.len()) as u64;
        // An output that takes over a donated input's handle is a new tensor, which may get that input's memory.
        let donated = program.graph().map_or(&[][..], Graph::donated);
        let donated =
            foldhash::HashSet::from_iter(donated.iter().filter_map(|&input| resident(&operands[input])));
        let reusable = targets.iter().map(|target| target.filter(|handle| !donated.contains(handle)));
        let outputs = estimate.outputs.iter().zip(reusable).map(|(spec, target)| self.output(spec, target));
        let outputs: Vec<_> = outputs.collect::<Result<_>>()?;
        self.check_time(estimate.time)?;
        let inputs: Vec<_> = operands.iter().map(|operand| self.input(operand)).collect::<Result<_>>()?;

        let mut copies = Copies::default();
        let mut uses = Vec::new();
        for (input, (operand, tensor)) in operands.into_iter().zip(&inputs).enumerate() {
            match operand {
                Operand::Inline(values) => copies.inputs.push((input, vec![values.bytes().clone()])),
                Operand::Resident(handle) => match program.graph().filter(|graph| graph.overwrites(input)) {
                    Some(graph) => uses.push(self.overwrite(graph, input, handle, tensor)?),
                    None => uses.push(self.use_tensor(handle, tensor, false)?),
                },
            }
        }
        for (output, (target, tensor)) in targets.into_iter().zip(&outputs).enumerate() {
            match target {
                Some(handle) => uses.push(self.use_tensor(handle, tensor, true)?),
                None => copies.outputs.push(output),
            }
        }
        let mut launch = self.scheduler.launch(program, inputs, outputs, estimate.time, self.user);
        launch.times = times;
        // A launch that allocates a tensor gets a different one each time, so it cannot be replayed unchanged.
        if let Some(repeatable) = self.repeatable.take().filter(|_| !self.allocates) {
            self.prepare(repeatable, &mut launch, graph, uses);
        }
        Ok(Work::Launch(launch, copies))
    }

    /// Caches the launch, so that its repeats skip admission. If an identical launch is cached already, this
    /// one reuses the definition that the worker has.
    fn prepare(
        &mut self,
        repeatable: Repeatable,
        launch: &mut Launch,
        graph: Option<GraphVersion>,
        tensors: Vec<TensorUse>,
    ) {
        let known = self.handles.prepared.find(&repeatable.message);
        if let Some(known) = known.filter(|known| known.graph == graph && known.tensors == tensors) {
            launch.prepared = known.launch.clone();
            return;
        }
        let command = PreparedCommand {
            launch: launch.prepared.clone(),
            fingerprint: repeatable.fingerprint,
            graph,
            tensors,
            times: launch.times,
            time: launch.time_as_one_slice(),
            host_bytes: self.host_bytes,
        };
        self.handles.prepared.keep(repeatable.message, command);
    }

    fn use_tensor(
        &mut self,
        handle: Handle,
        tensor: &Arc<DeviceTensor>,
        is_written: bool,
    ) -> Result<TensorUse> {
        if is_written {
            self.write(handle, tensor);
        } else {
            self.read(handle)?;
        }
        Ok(TensorUse { handle, id: tensor.id, is_written })
    }

    /// A donated tensor's handle holds an error from now on, and the job has the last reference to it.
    fn overwrite(
        &mut self,
        graph: &Graph,
        input: usize,
        handle: Handle,
        tensor: &Arc<DeviceTensor>,
    ) -> Result<TensorUse> {
        if graph.unspared_states().binary_search(&input).is_ok() {
            return self.use_tensor(handle, tensor, true);
        }
        self.place.write(&mut self.handles.tensors.get(handle)?.hazards);
        if !graph.is_state(input) {
            let cause = Reason::HandleNotFound.error(format!(
                "the tensor was donated to a launch, as its input {}; remove the Donate node to keep it",
                Quoted(graph.name(input))
            ));
            self.handles.tensors.fail(handle, &Arc::new(cause), false);
        }
        Ok(TensorUse { handle, id: tensor.id, is_written: true })
    }

    fn check_targets(&self, targets: &[Option<Handle>]) -> Result<()> {
        let mut handles = Vec::from_iter(targets.iter().flatten().copied());
        handles.sort_unstable();
        if let Some(pair) = handles.windows(2).find(|pair| pair[0] == pair[1]) {
            refuse!(InvalidRequest, "two outputs have the handle {}; give each its own", pair[0]);
        }
        self.handles.check_room(self.handles.tensors.count_new(handles))
    }

    fn input(&mut self, operand: &Operand) -> Result<Arc<DeviceTensor>> {
        match operand {
            Operand::Inline(values) => self.new_tensor(values.spec().clone()),
            Operand::Resident(handle) => Ok(self.handles.tensors.get(*handle)?.tensor.clone()),
        }
    }

    /// Returns the tensor to write an output to. An existing tensor of the right type and shape is
    /// overwritten, so that the addresses in a cached graph stay valid.
    fn output(&mut self, spec: &TensorSpec, target: Option<Handle>) -> Result<Arc<DeviceTensor>> {
        match target.and_then(|handle| self.handles.tensors.find(handle)) {
            Some(resident) if resident.tensor.spec == *spec => Ok(resident.tensor.clone()),
            _ => self.new_tensor(spec.clone()),
        }
    }
}

fn check_stages(graph: &Graph, inputs: &[Operand], targets: &[Option<Handle>], times: u32) -> Result<()> {
    if times > 1 {
        refuse!(
            InvalidRequest,
            "some of the graph's shapes depend on data, so a launch cannot repeat it; launch it once for each run"
        );
    }
    let read = foldhash::HashSet::from_iter(inputs.iter().filter_map(resident));
    for (output, handle) in
        targets.iter().enumerate().filter_map(|(output, target)| Some((output, (*target)?)))
    {
        graph.check_can_stay(output)?;
        // A later stage may still read the input.
        if read.contains(&handle) {
            refuse!(
                InvalidRequest,
                "some of the graph's shapes depend on data, so an output cannot overwrite an input; give it a tensor of its own"
            );
        }
    }
    Ok(())
}

fn resident(operand: &Operand) -> Option<Handle> {
    if let Operand::Resident(handle) = operand { Some(*handle) } else { None }
}

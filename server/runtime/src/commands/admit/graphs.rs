//! Admits the commands that create, edit and inspect graphs.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use telegpu_graph::{Graph, Known, Result, Size, refuse};
use telegpu_ipc::messages::PROFILE_ROUNDS;
use telegpu_proto::command::{Handle, Operand};

use super::{Admission, JOB_BYTES_PER_TENSOR, WorkOrEstimate};
use crate::commands::checked_graph::CheckedGraph;
use crate::commands::job::{Inspect, Work};
use crate::leases::handles::KeptGraph;
use crate::scheduler::{DeviceGraph, Estimate, Program};

/// What a job holds in host memory for each node of a graph that it keeps or describes.
const HOST_BYTES_PER_NODE: u64 = 1024;

impl Admission<'_> {
    pub(crate) fn create_graph(
        &mut self,
        handle: Handle,
        checked: CheckedGraph,
        bindings: HashMap<String, Handle>,
    ) -> Result<()> {
        self.handles.graphs.check_vacant(handle)?;
        self.handles.check_room(self.handles.graphs.count_new([handle]))?;
        let CheckedGraph { definition, device, footprint, .. } = checked;
        self.handles.check_node_room(footprint.nodes, self.limits)?;
        self.check_bindings(&device.graph, &bindings)?;
        self.handles.graphs.insert(handle, KeptGraph::new(device, definition, bindings, footprint));
        Ok(())
    }

    pub(crate) fn edit_graph(
        &mut self,
        handle: Handle,
        checked: Option<CheckedGraph>,
        changes: HashMap<String, Option<Handle>>,
    ) -> Result<Work> {
        let kept = self.handles.graphs.get(handle)?;
        let old = kept.device.clone();
        let old_footprint = kept.footprint;
        let mut bindings = kept.bindings.clone();
        if checked.as_ref().is_some_and(|checked| !Arc::ptr_eq(&checked.base, &kept.definition)) {
            refuse!(QueueFull, "another call changed the graph meanwhile; send the edit again");
        }
        let graph = checked.as_ref().map_or(&old.graph, |checked| &checked.device.graph);
        graph.arrange_some_inputs(changes.clone())?;
        bindings.retain(|name, _| !changes.contains_key(name));
        bindings.extend(changes.into_iter().filter_map(|(name, handle)| Some((name, handle?))));
        let bound = self.check_bindings(graph, &bindings)?;
        let footprint = checked.as_ref().map_or(old_footprint, |checked| checked.footprint);
        self.handles.check_node_room(footprint.nodes.saturating_sub(old_footprint.nodes), self.limits)?;
        self.host_bytes += JOB_BYTES_PER_TENSOR * bound.len() as u64;
        // The job keeps the old graph alive, and the limit on nodes no longer counts it, so it is charged here.
        if checked.is_some() {
            self.host_bytes += HOST_BYTES_PER_NODE * old_footprint.nodes;
        }

        let bound = bound
            .into_iter()
            .map(|handle| handle.map(|handle| self.read(handle)).transpose())
            .collect::<Result<_>>()?;
        let new = self.handles.graphs.update(handle, |kept| {
            self.place.write(&mut kept.hazards);
            kept.bindings = bindings;
            kept.edits += 1;
            kept.footprint = footprint;
            if let Some(checked) = checked {
                kept.device = checked.device;
                kept.definition = checked.definition;
            }
            kept.device.clone()
        })?;
        Ok(Work::Edit { old, new, bound })
    }

    /// Checks the bound tensors against the graph's inputs, and returns the handle of each input that is bound.
    fn check_bindings(
        &mut self,
        graph: &Graph,
        bindings: &HashMap<String, Handle>,
    ) -> Result<Vec<Option<Handle>>> {
        let bound = graph.arrange_some_inputs(bindings.clone())?;
        let mut specs = Vec::new();
        for (input, &handle) in
            bound.iter().enumerate().filter_map(|(input, handle)| Some((input, handle.as_ref()?)))
        {
            specs.push((
                input,
                graph.known_input(input, &self.spec_of(&Operand::Resident(handle))?, None)?.spec,
            ));
        }
        graph.check_fit(specs.iter().map(|(input, spec)| (*input, spec))).map(|()| bound)
    }

    /// Estimates one run of the graph. Returns `None` if that takes a walk over a large graph, which the
    /// caller must then do without holding the lease's locks.
    pub(super) fn estimate(
        &self,
        graph: &DeviceGraph,
        inputs: &[Known],
        is_large: bool,
    ) -> Result<Option<Arc<Estimate>>> {
        if is_large && self.may_defer {
            return Ok(graph.remembered_estimate(inputs));
        }
        graph.estimate(inputs).map(Some)
    }

    pub(crate) fn inspect_graph(
        &mut self,
        handle: Handle,
        inputs: &HashMap<String, Operand>,
        dims: &HashMap<String, u64>,
        profiles: bool,
    ) -> Result<WorkOrEstimate> {
        let kept = self.handles.graphs.get(handle)?;
        let device = kept.device.clone();
        let graph = device.graph.clone();
        let definition = kept.definition.clone();
        let is_large = kept.is_large();
        let footprint = kept.footprint;
        if footprint.inspection_bytes > self.max_reply_bytes {
            refuse!(
                LimitExceeded,
                "the inspection would take about {}, and a message may have {} (--max-message, max_reply_bytes); inspect a smaller graph, or use shorter names",
                Size(footprint.inspection_bytes),
                Size(self.max_reply_bytes)
            );
        }
        let operands = graph.arrange_some_inputs(kept.with_bindings(inputs))?;
        let given: Vec<_> = operands
            .iter()
            .map(|operand| operand.as_ref().map(|operand| self.spec_of(operand)).transpose())
            .collect::<Result<_>>()?;
        let specs = graph.complete_specs(&Vec::from_iter(given.iter().map(Option::as_ref)), dims)?;
        let known = |input: usize| {
            graph.known_input(input, &specs[input], operands[input].as_ref().and_then(Operand::inline))
        };
        let known: Vec<Known> = (0..specs.len()).map(known).collect::<Result<_>>()?;
        let Some(estimate) = self.estimate(&device, &known, is_large)? else {
            return Ok(ControlFlow::Break((device, known)));
        };
        self.host_bytes += footprint.inspection_bytes + HOST_BYTES_PER_NODE * footprint.nodes;
        let time = estimate.time.saturating_mul(if profiles { PROFILE_ROUNDS } else { 0 });
        self.check_time(time)?;

        // State and donated inputs get temporary tensors too, so that profiling does not change the caller's.
        let is_resident =
            |input: usize| matches!(operands[input], Some(Operand::Resident(_))) && !graph.overwrites(input);
        let stand_ins: Vec<_> = (0..specs.len())
            .map(|input| (!is_resident(input)).then(|| self.new_tensor(specs[input].clone())).transpose())
            .collect::<Result<_>>()?;
        let mut inputs = Vec::new();
        let mut fillings = Vec::new();
        for (stand_in, operand) in stand_ins.into_iter().zip(operands) {
            match (stand_in, operand) {
                (Some(tensor), operand) => {
                    fillings.push((tensor.clone(), operand.as_ref().and_then(Operand::inline).cloned()));
                    inputs.push(tensor);
                }
                (None, Some(Operand::Resident(handle))) => inputs.push(self.read(handle)?),
                (None, _) => refuse!(Internal, "an input has no tensor"),
            }
        }
        let launch =
            self.scheduler.launch(Program::Graph(device, known), inputs, Vec::new(), time, self.user);
        let inspect = Inspect { launch, fillings, profiles, definition, is_large };
        Ok(ControlFlow::Continue(Work::Inspect(Box::new(inspect))))
    }
}

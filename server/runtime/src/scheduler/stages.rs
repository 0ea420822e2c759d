//! Runs a graph whose shapes depend on data. Each stage is a launch of its own, which is planned once the one before it
//! has given the values that its shapes depend on.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use telegpu_graph::limits::MAX_FOLDED_ELEMENTS;
use telegpu_graph::{HostTensor, Known, Result, ValueId};

use super::graph::{DeviceStage, Stages};
use super::{
    Caller, Copies, DeviceGraph, DeviceTensor, Finished, Launch, Program, check_reply_size, check_time,
};
use crate::parking::Need;

/// A launch between two of its stages.
struct Progress<'a> {
    whole: &'a DeviceGraph,
    launch: &'a Launch,
    caller: &'a Caller,
    on_device: HashMap<ValueId, Arc<DeviceTensor>>,
    on_host: HashMap<ValueId, HostTensor>,
    estimate: Duration,
}

impl DeviceGraph {
    /// Runs the stages to their end, and adds them to `finished`. Returns the tensors of the outputs that are `wanted`.
    pub(super) async fn run_stages(
        &self,
        stages: &Stages,
        (launch, known): (&Launch, &[Known]),
        caller: &Caller,
        wanted: &[usize],
        finished: &mut Finished,
    ) -> Result<Vec<Arc<DeviceTensor>>> {
        let values =
            known.iter().enumerate().filter_map(|(input, known)| Some((input, known.value.clone()?)));
        let mut progress = Progress {
            whole: self,
            launch,
            caller,
            on_device: launch.inputs.iter().cloned().enumerate().collect(),
            on_host: values.collect(),
            estimate: Duration::ZERO,
        };
        finished.is_cache_hit = true;
        for stage in &stages.all {
            let part = progress.launch_of(stage, stages)?;
            let done = progress.run(stage, &part).await?;
            finished.device_time += done.device_time;
            finished.is_cache_hit &= done.is_cache_hit;
        }
        let tensors = Vec::from_iter(
            wanted.iter().map(|&output| progress.on_device[&self.graph.outputs()[output]].clone()),
        );
        let remedy = "its size depends on data, so make the graph give fewer, or raise --max-message";
        check_reply_size(tensors.iter().map(|tensor| &tensor.spec), stages.max_reply_bytes, remedy)?;
        Ok(tensors)
    }
}

impl Progress<'_> {
    fn launch_of(
        &mut self,
        DeviceStage { device, inputs, outputs }: &DeviceStage,
        stages: &Stages,
    ) -> Result<Launch> {
        let DeviceGraph { graph, scheduler, .. } = self.whole;
        let known = inputs.iter().enumerate().map(|(input, value)| {
            device.graph.known_input(input, &self.on_device[value].spec, self.on_host.get(value))
        });
        let known = known.collect::<Result<Vec<_>>>()?;
        let estimate = device.estimate(&known)?;
        self.estimate = self.estimate.saturating_add(estimate.time);
        check_time(self.estimate, scheduler, &stages.limits)?;

        let fixed = graph
            .outputs()
            .iter()
            .zip(&self.launch.outputs)
            .filter(|&(&value, _)| !graph.is_shaped_by_data(value));
        let fixed = HashMap::from_iter(fixed);
        let results = outputs.iter().zip(&estimate.outputs).map(|(value, spec)| match fixed.get(value) {
            Some(&tensor) => Ok(tensor.clone()),
            None => scheduler.tensor(&self.caller.user, spec.clone()),
        });
        let results = results.collect::<Result<_>>()?;
        let operands = inputs.iter().map(|value| self.on_device[value].clone()).collect();
        let mut launch = scheduler.launch(
            Program::Graph(device.clone(), known),
            operands,
            results,
            estimate.time,
            &self.caller.user,
        );
        // A later stage has a plan for each size that the data has, so those count against the caller.
        if !outputs.iter().any(|&value| graph.is_shaped_by_data(value)) {
            launch.plan_owner = self.launch.plan_owner;
        }
        Ok(launch)
    }

    async fn run(&mut self, stage: &DeviceStage, part: &Launch) -> Result<Finished> {
        let DeviceGraph { graph, scheduler, .. } = self.whole;
        let user = &self.caller.user;
        let scratch = scheduler.scratch_of(part, user, &mut None).await?;
        let tensors = part.outputs.iter().map(|tensor| tensor.spec.bytes()).fold(0, u64::saturating_add);
        self.caller.enter(scheduler, &part.tensors(), Need { tensors, ..scratch }).await?;

        let is_read = |&output: &usize| {
            graph.is_read_back(stage.outputs[output])
                && part.outputs[output].spec.elements() <= MAX_FOLDED_ELEMENTS
        };
        let read = Vec::from_iter((0..stage.outputs.len()).filter(is_read));
        let copies = Copies { outputs: read.clone(), ..Copies::default() };
        let mut finished = scheduler.send_at_once(part, copies, self.caller, None).await?.finish().await?;
        self.on_host.extend(read.iter().map(|&output| stage.outputs[output]).zip(finished.outputs.drain(..)));
        self.on_device.extend(stage.outputs.iter().copied().zip(part.outputs.iter().cloned()));
        Ok(finished)
    }
}

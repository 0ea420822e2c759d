//! Sends a launch to the worker: its input copies, its run, and its output copies.
//!
//! A GEMM, a lease's graph and a served model's batch all go through [`Scheduler::send`].

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use telegpu_graph::ops::Gemm;
use telegpu_graph::{Graph, HostTensor, Known, Result, TensorSpec};
use telegpu_ipc::messages::{LONG_RUN, LaunchDef, LaunchId, Request, Run};
use telegpu_proto::command::Part;
use telegpu_shm::Payer;

use super::{Caller, DeviceGraph, DeviceTensor, PreparedLaunch, Scheduler, Turn};
use crate::supervisor::{Completion, wait_for_all};
use crate::users::User;

/// A launch with many repeats is cut into slices of about this length. Other users' turns and cancellation
/// take effect between slices.
const SLICE: Duration = Duration::from_millis(10);
/// Slices sized by an estimate are shorter, since a small operation can take several times that.
const UNMEASURED_SLICE: Duration = Duration::from_millis(2);
/// The length of a slice while several users share the device, so that none of them waits long.
const SHARED_SLICE: Duration = Duration::from_millis(1);
const SLICES_IN_FLIGHT: usize = 2;
/// No launch is cheaper than this for the worker, even one of an empty graph.
const SHORTEST_RUN: Duration = Duration::from_micros(2);

pub enum Program {
    Gemm(Gemm),
    /// A graph comes with what is known of each of its inputs.
    Graph(Arc<DeviceGraph>, Vec<Known>),
}

/// A program with its tensors, which has passed every check. It can be sent any number of times.
pub struct Launch {
    pub program: Program,
    pub inputs: Vec<Arc<DeviceTensor>>,
    pub outputs: Vec<Arc<DeviceTensor>>,
    pub times: u32,
    /// The estimated time of one run.
    pub estimate: Duration,
    /// Identical launches may share this, which lets the worker merge their runs.
    pub prepared: Arc<PreparedLaunch>,
    pub(super) plan_owner: Payer,
}

/// The tensors of a launch that come from the host or go back to it, by their positions.
#[derive(Default)]
pub struct Copies {
    /// Each input's bytes may come in pieces, as those of a batch do.
    pub inputs: Vec<(usize, Vec<Bytes>)>,
    pub outputs: Vec<usize>,
    /// Only so many rows of each output are read, since the others are spare. A graph with stages is read whole.
    pub used_rows: Option<u64>,
}

/// A launch whose requests have all gone to the worker. It holds no tensor, so frees need not wait for it.
pub struct Sent {
    writes: Vec<Completion>,
    /// Each slice or segment that has not been waited for, with its count of repeats.
    pub(super) slices: VecDeque<(u32, Completion)>,
    reads: Vec<BoxFuture<'static, Result<HostTensor>>>,
    finished: Finished,
}

pub struct Finished {
    /// The tensors that were read back, in the order of [`Copies::outputs`].
    pub outputs: Vec<HostTensor>,
    pub device_time: Duration,
    pub is_cache_hit: bool,
    /// The moment at which all the input copies had been sent.
    pub launched: Instant,
}

impl Scheduler {
    /// Makes a launch. Its plan is cached for `plan_owner`, and counts against their quota.
    pub fn launch(
        &self,
        program: Program,
        inputs: Vec<Arc<DeviceTensor>>,
        outputs: Vec<Arc<DeviceTensor>>,
        estimate: Duration,
        plan_owner: &User,
    ) -> Launch {
        let prepared = Arc::new(PreparedLaunch::new(LaunchId(self.new_id()), self.link.clone()));
        Launch { program, inputs, outputs, times: 1, estimate, prepared, plan_owner: plan_owner.payer() }
    }

    /// Returns the same launch, but with its plan cached for and charged to `plan_owner`.
    pub fn with_plan_owner(&self, launch: Launch, plan_owner: &User) -> Launch {
        if launch.plan_owner == plan_owner.payer() {
            return launch;
        }
        let Launch { program, inputs, outputs, times, estimate, .. } = launch;
        Launch { times, ..self.launch(program, inputs, outputs, estimate, plan_owner) }
    }

    /// Queues the copies in, the run and the copies out, one behind the other.
    ///
    /// A caller that has taken the run's turn already passes it as `turn`.
    pub async fn send(
        &self,
        launch: &Launch,
        copies: Copies,
        caller: &Caller,
        turn: Option<Turn>,
    ) -> Result<Sent> {
        let Program::Graph(device, known) = &launch.program else {
            return self.send_at_once(launch, copies, caller, turn).await;
        };
        let Some(stages) = &device.stages else {
            return self.send_at_once(launch, copies, caller, turn).await;
        };
        turn.into_iter().for_each(Turn::give_back);
        let in_stages = async {
            let mut sent = Sent::after(launch.fill(copies.inputs, &caller.user).await?);
            wait_for_all(std::mem::take(&mut sent.writes)).await?;
            for tensor in device
                .run_stages(stages, (launch, known), caller, &copies.outputs, &mut sent.finished)
                .await?
            {
                sent.read(&tensor, Part::whole(&tensor.spec), &caller.user).await;
            }
            Ok(sent)
        };
        Box::pin(in_stages).await
    }

    /// Sends a launch that has no stages.
    pub(super) async fn send_at_once(
        &self,
        launch: &Launch,
        copies: Copies,
        caller: &Caller,
        mut turn: Option<Turn>,
    ) -> Result<Sent> {
        let plan = self.plan(launch, &caller.user, &mut turn).await?;
        let writes = launch.fill(copies.inputs, &caller.user).await?;
        if launch.program.flag().is_some() {
            self.link.request(caller.user.payer(), Request::Settle(launch.define()), ()).wait().await?;
        }
        let mut sent = Sent::after(writes);
        let run_time = if plan.summary.segments.len() == 1 {
            self.send_slices(launch, caller, turn, &mut sent).await?
        } else {
            turn.into_iter().for_each(Turn::give_back);
            Box::pin(self.send_segments(launch, &plan, caller, &mut sent)).await?
        };
        // Its last run will write the state, and a failure would tell the client that the state was spared.
        if launch.program.flag().is_some() {
            caller.commit();
        }
        // Reads that waited for a long run inside the worker would hold streams and arena slots that others need.
        if run_time > LONG_RUN {
            sent.wait_for_run().await?;
        }
        for output in copies.outputs {
            let tensor = &launch.outputs[output];
            sent.read(tensor, first_rows(&tensor.spec, copies.used_rows)?, &caller.user).await;
        }
        Ok(sent)
    }

    /// Cuts the repeats into slices that each take a turn. Returns the time of one run, which is the estimate
    /// unless a slice has been measured.
    async fn send_slices(
        &self,
        launch: &Launch,
        caller: &Caller,
        mut first_turn: Option<Turn>,
        sent: &mut Sent,
    ) -> Result<Duration> {
        let mut slice = UNMEASURED_SLICE;
        let mut run_time = launch.estimate.max(SHORTEST_RUN);
        let mut left = launch.times;
        while left > 0 {
            if sent.slices.len() == SLICES_IN_FLIGHT {
                run_time = sent.wait_for_slice().await?.max(SHORTEST_RUN);
                slice = SLICE;
            }
            let slice = if left > 1 && self.launches.is_shared() { SHARED_SLICE } else { slice };
            let times = (slice.div_duration_f64(run_time) as u32).clamp(1, left);
            let estimate = run_time * times;
            let turn = match first_turn.take() {
                Some(turn) => turn,
                None => self.turn_while_present(launch, caller, estimate).await?,
            };
            let run = Run { launch: launch.define(), segment: 0, times, estimate };
            sent.slices.push_back((times, self.link.request(caller.user.payer(), Request::Run(run), turn)));
            caller.note_sent();
            left -= times;
        }
        Ok(run_time)
    }

    /// Has the worker plan and instantiate a launch, without running it. Stages get that when they first run.
    pub async fn instantiate(&self, launch: &Launch, user: &User) -> Result<()> {
        if launch.has_stages() {
            return Ok(());
        }
        self.plan(launch, user, &mut None).await?;
        let turn = self.launches.turn(user, launch.planning_time()).await;
        self.link.request(user.payer(), Request::Instantiate(launch.define()), turn).wait().await.map(drop)
    }

    pub async fn turn(&self, caller: &Caller, cost: Duration) -> Turn {
        let start = Instant::now();
        let turn = self.launches.turn(&caller.user, cost).await;
        self.queue_seconds.record(start.elapsed());
        turn.shared_by(&caller.shares)
    }

    /// A caller whose client has disconnected gets no turn until it is back.
    async fn turn_while_present(&self, launch: &Launch, caller: &Caller, cost: Duration) -> Result<Turn> {
        loop {
            caller.until_present(&launch.tensors()).await?;
            let turn = self.turn(caller, cost).await;
            if caller.is_present() {
                return Ok(turn);
            }
            turn.give_back();
        }
    }

    /// Returns a turn if one is available without waiting.
    pub fn try_turn(&self, user: &User, cost: Duration) -> Option<Turn> {
        self.launches.try_turn(user, cost).inspect(|_| self.queue_seconds.record(0.0))
    }
}

fn first_rows(tensor: &TensorSpec, rows: Option<u64>) -> Result<Part> {
    let (Some(rows), [all, row @ ..]) = (rows, tensor.shape()) else { return Ok(Part::whole(tensor)) };
    Ok(Part::whole(&TensorSpec::new(tensor.dtype(), [&[rows.min(*all)], row].concat())?))
}

impl Sent {
    fn after(writes: Vec<Completion>) -> Self {
        let finished = Finished {
            outputs: Vec::new(),
            device_time: Duration::ZERO,
            is_cache_hit: false,
            launched: Instant::now(),
        };
        Self { writes, slices: VecDeque::new(), reads: Vec::new(), finished }
    }

    async fn read(&mut self, tensor: &DeviceTensor, part: Part, user: &User) {
        self.reads.push(Box::pin(tensor.read(user, part)).await.boxed());
    }

    /// Waits until the run has ended, so that its outputs are known to be good.
    async fn wait_for_run(&mut self) -> Result<()> {
        while !self.slices.is_empty() {
            self.wait_for_slice().await?;
        }
        Ok(())
    }

    /// Waits for the oldest slice, and returns the time of one of its runs.
    pub(super) async fn wait_for_slice(&mut self) -> Result<Duration> {
        // A copy that failed is the cause of the run's failure, so its error comes first.
        wait_for_all(std::mem::take(&mut self.writes)).await?;
        let Some((times, slice)) = self.slices.pop_front() else { return Ok(Duration::ZERO) };
        let outcome = slice.wait().await?;
        self.finished.device_time += outcome.device_time;
        self.finished.is_cache_hit = outcome.is_cache_hit;
        Ok(outcome.device_time / times)
    }

    pub async fn finish(mut self) -> Result<Finished> {
        self.wait_for_run().await?;
        for read in self.reads {
            self.finished.outputs.push(read.await?);
        }
        Ok(self.finished)
    }
}

impl Program {
    pub fn graph(&self) -> Option<&Graph> {
        if let Program::Graph(device, _) = self { Some(&device.graph) } else { None }
    }

    /// Returns the position of the input that takes a failure in place of the other state.
    pub fn flag(&self) -> Option<usize> {
        self.graph()?.flag()
    }

    pub fn has_spared_state(&self) -> bool {
        self.graph().is_some_and(|graph| graph.states().len() > graph.unspared_states().len())
    }
}

impl Launch {
    pub(crate) fn tensors(&self) -> [&[Arc<DeviceTensor>]; 2] {
        [&self.inputs, &self.outputs]
    }

    /// Returns the estimated time of all the launch's runs, if they fit in one turn and need not be settled first.
    pub fn time_as_one_slice(&self) -> Option<Duration> {
        let time = self.estimate.max(SHORTEST_RUN).saturating_mul(self.times);
        let longest = if self.times == 1 { LONG_RUN } else { SHARED_SLICE };
        (time <= longest && self.program.flag().is_none() && !self.has_stages()).then_some(time)
    }

    pub(super) fn has_stages(&self) -> bool {
        self.program.graph().is_some_and(Graph::has_stages)
    }

    async fn fill(&self, inputs: Vec<(usize, Vec<Bytes>)>, user: &User) -> Result<Vec<Completion>> {
        let mut writes = Vec::new();
        for (input, pieces) in inputs {
            writes.extend(Box::pin(self.inputs[input].fill(user, &pieces)).await?);
        }
        Ok(writes)
    }

    pub(super) fn planning_time(&self) -> Duration {
        if let Program::Graph(graph, _) = &self.program { graph.planning_time() } else { Duration::ZERO }
    }

    pub(super) fn define(&self) -> LaunchId {
        self.prepared.define(|| {
            let known = if let Program::Graph(_, known) = &self.program { &known[..] } else { &[] };
            let ids = |tensors: &[Arc<DeviceTensor>]| tensors.iter().map(|tensor| tensor.id).collect();
            let shape_values =
                known.iter().enumerate().filter_map(|(input, known)| Some((input, known.value.clone()?)));
            let overwritten = self
                .program
                .graph()
                .into_iter()
                .flat_map(|graph| graph.states().iter().chain(graph.donated()));
            LaunchDef {
                program: self.program.id(),
                inputs: ids(&self.inputs),
                shape_values: shape_values.collect(),
                overwritten: overwritten.map(|&input| self.inputs[input].id).collect(),
                flag: self.program.flag().map(|input| self.inputs[input].id),
                outputs: ids(&self.outputs),
                plan_owner: self.plan_owner,
            }
        })
    }
}

//! A model on one worker: its weights, and tensors for its inputs and outputs in each shape.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::{Error, Known, Reason, Result, Size, TensorSpec, refuse};
use telegpu_ipc::messages::LONG_RUN;
use telegpu_runtime::parking::{Need, Reservation, Room};
use telegpu_runtime::scheduler::{
    Caller, Copies, DeviceGraph, DeviceTensor, Estimate, Finished, Launch, Program, Scheduler, Turn,
    check_time, make_room_in_quota,
};
use telegpu_runtime::supervisor::wait_for_all;
use telegpu_runtime::users::User;

use super::model::Model;
use crate::host::Host;

/// How many shapes outside the buckets are remembered.
const REMEMBERED_SHAPES: NonZeroUsize = NonZeroUsize::new(256).unwrap();
/// Up to this size, the tensors of a shape outside the buckets are kept for reuse. Larger ones are charged to
/// their caller, and freed after one run.
const KEPT_BYTES: u64 = 256 << 10;
/// A shorter run takes mostly the time of starting its kernels.
const COSTLY_RUN: Duration = Duration::from_millis(1);

pub struct Replica {
    pub scheduler: Arc<Scheduler>,
    room: Arc<Room>,
    model: Arc<Model>,
    host: Arc<Host>,
    graph: Arc<DeviceGraph>,
    /// The weights on the device, which are the last inputs of every launch.
    weights: Vec<Arc<DeviceTensor>>,
    buckets: HashMap<Vec<Known>, Arc<Shape>>,
    /// From this size of a bucket on, its time grows with its size, so that what only fills it up is a loss.
    pub least_costly_size: u64,
    other_shapes: Mutex<LruCache<Vec<Known>, Arc<Shape>, RandomState>>,
}

/// The cost estimate and the reusable tensors of a model, for one set of input shapes.
pub struct Shape {
    pub inputs: Vec<Known>,
    pub estimate: Arc<Estimate>,
    /// Whether this is a configured bucket, whose plan is the server's and is shared by all users. Any other
    /// plan counts against its caller's quota.
    is_bucket: bool,
    /// The launches whose tensors no run is using. Reusing them keeps the addresses in the plan's instances valid.
    idle: Mutex<Vec<Launch>>,
}

impl Replica {
    /// Puts the weights on the device, and makes no buckets.
    pub async fn upload(model: &Arc<Model>, scheduler: Arc<Scheduler>, host: &Arc<Host>) -> Result<Self> {
        let room = host.parking.room(&scheduler).clone();
        let mut weights = Vec::new();
        for weight in &model.weights {
            let need = Need::of_tensors(weight.spec().bytes());
            let _room = room.make_for(&scheduler, &host.server, need).await;
            weights.push(weight.upload(&scheduler, &host.server).await?);
        }
        let graph = scheduler.graph(model.graph.clone(), &host.limits, host.limits.max_message).await?;
        Ok(Self {
            room,
            scheduler,
            model: model.clone(),
            host: host.clone(),
            graph,
            weights,
            buckets: HashMap::default(),
            least_costly_size: u64::MAX,
            other_shapes: Mutex::new(LruCache::with_hasher(REMEMBERED_SHAPES, RandomState::default())),
        })
    }

    /// Uploads the weights, and warms up every bucket.
    pub async fn load(model: &Arc<Model>, scheduler: Arc<Scheduler>, host: &Arc<Host>) -> Result<Arc<Self>> {
        let mut replica = Self::upload(model, scheduler, host).await?;
        // The largest buckets are warmed first, so that the small ones stay if the cache cannot hold all of them.
        for (position, extent) in model.layout.buckets().into_iter().enumerate().rev() {
            let shape = model
                .layout
                .stand_ins(&model.graph, extent, model.sequence.sample.unwrap_or(1))
                .and_then(|inputs| replica.walk(inputs, true));
            // A bucket is skipped if the model does not take its free axes, or if it exceeds a limit. Requests
            // then get that error themselves.
            if let Ok(shape) = shape {
                replica
                    .warm(&shape, position == 0)
                    .await
                    .map_err(|error| model.explain_padding(error.within(model.layout.bucket_name(extent))))?;
                if shape.estimate.time >= COSTLY_RUN {
                    replica.least_costly_size = replica.least_costly_size.min(model.layout.size(extent));
                }
                replica.buckets.insert(shape.inputs.clone(), shape);
            }
        }
        Ok(Arc::new(replica))
    }

    /// Makes a bucket's instances. Quick ones also run once, and with `must_run` the first always does, to
    /// prove that the model works.
    async fn warm(&self, shape: &Shape, must_run: bool) -> Result<()> {
        let server = &self.host.server;
        let caller = Caller::of(server);
        let inputs = Vec::from_iter(
            shape.inputs.iter().map(|input| vec![Bytes::from(vec![0; input.spec.bytes() as usize])]),
        );
        for instance in 0..self.model.config.instances {
            let launch = self.allocate(shape, server, server).await?;
            let _room = self.room_for_scratch(&launch, server, server, &mut None).await?;
            self.scheduler.instantiate(&launch, server).await?;
            if shape.estimate.time <= LONG_RUN || (must_run && instance == 0) {
                let copies =
                    Copies { inputs: inputs.iter().cloned().enumerate().collect(), ..Copies::default() };
                let run = async { self.scheduler.send(&launch, copies, &caller, None).await?.finish().await };
                match run.await {
                    // Zeros need not be valid indices. With padding, though, this error reveals a length past
                    // the model's last position, so there it counts.
                    Err(error)
                        if error.reason() == Reason::IndexOutOfRange
                            && self.model.layout.lengths.is_empty() => {}
                    Err(error) if is_overflow(&error) => {}
                    outcome => drop(outcome?),
                }
            }
            shape.idle.lock().push(launch);
        }
        Ok(())
    }

    /// Whether its worker lives and responds.
    pub fn is_alive(&self) -> bool {
        self.scheduler.link.loss().is_none() && self.scheduler.link.is_responsive()
    }

    /// Finds or makes the shape for these inputs. It fails if the model does not take them, or if they exceed a limit.
    pub fn shape(&self, inputs: Vec<Known>) -> Result<Arc<Shape>> {
        if let Some(shape) =
            self.buckets.get(&inputs).cloned().or_else(|| self.other_shapes.lock().get(&inputs).cloned())
        {
            return Ok(shape);
        }
        let shape = self.walk(inputs.clone(), false)?;
        Ok(self.other_shapes.lock().get_or_insert(inputs, || shape).clone())
    }

    fn walk(&self, inputs: Vec<Known>, is_bucket: bool) -> Result<Arc<Shape>> {
        let bytes = total_bytes(inputs.iter().map(|input| &input.spec));
        let limit = self.host.limits.max_message;
        if bytes > limit {
            let bytes = Size(bytes);
            let limit = Size(limit);
            refuse!(
                LimitExceeded,
                "once padded, the inputs take {bytes}, and the limit is {limit} (--max-message); send fewer rows"
            );
        }
        let estimate = self.graph.estimate(&self.model.with_weights(&inputs))?;
        check_time(estimate.time, &self.scheduler, &self.host.limits)?;
        Ok(Arc::new(Shape { inputs, estimate, is_bucket, idle: Mutex::default() }))
    }

    /// Runs the model once. Without a `turn`, it waits for one.
    pub async fn run(
        &self,
        shape: &Shape,
        caller: &Caller,
        mut turn: Option<Turn>,
        copies: Copies,
    ) -> Result<Finished> {
        let server = &self.host.server;
        let bytes = shape.bytes();
        if !shape.is_bucket {
            Box::pin(make_room_in_quota(&caller.user, bytes, Some(&self.scheduler.link))).await;
        }
        let is_kept = shape.is_bucket || bytes <= KEPT_BYTES;
        let plan_owner = if shape.is_bucket { server } else { &caller.user };
        let idle = shape.idle.lock().pop();
        let launch = match idle {
            Some(launch) => self.scheduler.with_plan_owner(launch, plan_owner),
            None => {
                Box::pin(self.allocate(shape, if is_kept { server } else { &caller.user }, plan_owner))
                    .await?
            }
        };
        let room = self.room_for_scratch(&launch, &caller.user, plan_owner, &mut turn).await?;
        let sent = self.scheduler.send(&launch, copies, caller, turn).await;
        drop(room);
        let finished = async { sent?.finish().await }.await;
        // Any failure but a failed check has freed the outputs' memory, so those tensors cannot be reused.
        if is_kept && finished.as_ref().err().is_none_or(is_failed_check) {
            shape.idle.lock().push(launch);
        }
        finished
    }

    /// Makes room for a run's scratch, in its plan owner's quota and on the device. The turn is given back if that takes long.
    async fn room_for_scratch(
        &self,
        launch: &Launch,
        user: &User,
        plan_owner: &User,
        turn: &mut Option<Turn>,
    ) -> Result<Option<Reservation>> {
        let need = self.scheduler.scratch_of(launch, user, turn).await?;
        if *plan_owner != self.host.server {
            Box::pin(make_room_in_quota(plan_owner, need.scratch, Some(&self.scheduler.link))).await;
        }
        if self.room.may_be_short(&self.scheduler, need, 0) {
            turn.take().into_iter().for_each(Turn::give_back);
        }
        Ok(self.room.make_for(&self.scheduler, plan_owner, need).await)
    }

    async fn allocate(&self, shape: &Shape, owner: &User, plan_owner: &User) -> Result<Launch> {
        let _room = self.room.make_for(&self.scheduler, owner, Need::of_tensors(shape.bytes())).await;
        let tensors = shape.tensors().map(|spec| self.scheduler.tensor(owner, spec.clone()));
        let mut inputs = tensors.collect::<Result<Vec<_>>>()?;
        let mut allocations = Vec::new();
        for tensor in &inputs {
            allocations.push(tensor.allocate().await);
        }
        wait_for_all(allocations).await?;
        let outputs = inputs.split_off(shape.inputs.len());
        inputs.extend_from_slice(&self.weights);
        let program = Program::Graph(self.graph.clone(), shape.inputs.clone());
        Ok(self.scheduler.launch(program, inputs, outputs, shape.estimate.time, plan_owner))
    }
}

impl Shape {
    /// Returns whether this is a shape outside the buckets whose run is too long for other requests to wait behind.
    pub fn is_outsized(&self) -> bool {
        !self.is_bucket && self.estimate.time > LONG_RUN
    }

    /// Returns the total size of the shape's inputs and outputs.
    pub fn bytes(&self) -> u64 {
        total_bytes(self.tensors())
    }

    fn tensors(&self) -> impl Iterator<Item = &TensorSpec> {
        self.inputs.iter().map(|input| &input.spec).chain(&self.estimate.outputs)
    }
}

/// Returns whether the launch ran to its end, and the device found a bad index, a bad mask or an overflow.
pub fn is_failed_check(error: &Error) -> bool {
    matches!(error.reason(), Reason::IndexOutOfRange | Reason::InvalidRequest) || is_overflow(error)
}

/// Returns whether an output was not finite, in a model that `precision` runs in f16.
pub fn is_overflow(error: &Error) -> bool {
    error.reason() == Reason::Overflow
}

fn total_bytes<'a>(specs: impl Iterator<Item = &'a TensorSpec>) -> u64 {
    specs.map(TensorSpec::bytes).fold(0, u64::saturating_add)
}

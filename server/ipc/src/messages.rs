//! What the front and a worker say to each other. Both are one binary, so there are no versions.

use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use telegpu_graph::device::{DeviceInfo, KernelImage, MemoryReport};
use telegpu_graph::inspection::{Edited, RunningGraph};
use telegpu_graph::ops::Gemm;
use telegpu_graph::{DType, Error, HostTensor, Known, Result, TensorSpec};
use telegpu_shm::Payer;

/// Different users' runs take turns on the device, so that each is timed by itself. One that is estimated
/// above this runs beside the others instead, as they could not wait for it.
pub const LONG_RUN: Duration = Duration::from_millis(25);

/// How often profiling runs each task of a plan.
pub const PROFILE_ROUNDS: u32 = 4;

/// A caller's region is pinned in pieces of this size, so that others get their turns in between. No copy spans two.
pub const PIECE_BYTES: usize = 16 << 20;

/// Names a tensor in the worker. The front chooses it and never uses it twice, unlike a caller's handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GraphId(pub u64);

/// Names a launch that the worker keeps ready, from its definition until it is forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct LaunchId(pub u64);

/// Names a plan, so that the worker can tell the front when it has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PlanId(pub u64);

/// Names a region of memory that a caller on this host shares with the worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RegionId(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackendKind {
    Cuda,
    Cpu,
}

impl BackendKind {
    pub fn name(self) -> &'static str {
        match self {
            BackendKind::Cuda => "cuda",
            BackendKind::Cpu => "cpu",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub backend: BackendKind,
    /// Which of NVIDIA's libraries to load, as JSON that only the back end reads.
    pub libraries: String,
    /// The folder in which compiled kernels are kept.
    pub kernel_cache: Option<PathBuf>,
    pub autotunes: bool,
    pub device: u32,
    /// How many devices the server has. CPU devices divide the machine's memory among them.
    pub devices: u32,
    /// The worker's row in the tally of users' memory.
    pub row: usize,
    /// The server's own column in the tally of users' memory. Its plans are those of the served models, which
    /// no user may evict.
    pub server: Payer,
    pub memory_cap: Option<u64>,
    /// The most steps that a graph may have for the worker to plan it.
    pub max_steps: usize,
    pub streams: usize,
    pub cache: CacheLimits,
    /// How long to poll after activity before sleeping.
    pub spin: Duration,
    /// How long the device must be idle before pooled memory goes back to the driver.
    pub trim_after: Duration,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CacheLimits {
    pub plans: usize,
    pub bytes: u64,
    pub instances_per_plan: usize,
}

/// A message from the front to a worker. Messages take effect in the order in which they are sent.
#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    /// This must be the first message. The worker opens the device, answers `Started`, and begins to serve.
    Start(Box<Settings>),
    /// The worker answers a request with `Done` or `Refused`, under the same number.
    Request(u64, Payer, Request),
    /// Brings the next piece of a [`SentGraph`](crate::SentGraph).
    DefineGraph(GraphId, Bytes),
    ForgetGraph(GraphId),
    /// Drops a graph's cached plans, and keeps the graph.
    EvictPlansOf(GraphId),
    DefineLaunch(LaunchId, Box<LaunchDef>),
    ForgetLaunch(LaunchId),
    /// No more segments will come for the run or the inspection that this launch has begun.
    AbandonRun(LaunchId),
    ForgetRegion(RegionId),
    Free(TensorId),
    /// Frees the tensor's memory, and fails whatever reads it until it is written again.
    Poison(TensorId, Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Allocate(TensorId, TensorSpec),
    /// Takes over the region with this identity, which was sent just before.
    AdoptRegion(RegionId, u64),
    PinNextPiece(RegionId),
    Write(Transfer),
    /// Copies bytes from a tensor to the host. An empty read only waits until the tensor has been written.
    Read(Transfer),
    /// Makes a plan, and compiles and loads its kernels, beside the worker's other work.
    Plan(Box<PlanDef>),
    /// Does the same for the plan that this edit will need, if it needs one.
    PlanEdit(GraphUpdate),
    /// Waits until no earlier work can still fail in a way that the launch's flag would not show on the device.
    Settle(LaunchId),
    Run(Run),
    /// Caches the launch's plan, with one more instance for its tensors, which must all have memory. Nothing runs.
    Instantiate(LaunchId),
    /// Describes one segment of a launch's plan, and with `profiles` times its tasks. The segments are asked for in
    /// their order. The launch has no outputs, and its state inputs are temporary tensors.
    Inspect {
        launch: LaunchId,
        segment: u32,
        profiles: bool,
    },
    Edit(GraphUpdate),
    LoadKernel(u64, KernelImage),
    /// Drops the payer's cached plans, to make room in their quota for another worker.
    EvictPlans,
    /// Hands the pool's idle memory back to the driver.
    Trim,
    /// Does nothing. Its answer shows that the worker has taken the messages before it.
    CatchUp,
    Report,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Transfer {
    pub tensor: TensorId,
    pub offset: u64,
    /// The shared region on the host's side of the copy, or `None` for the arena.
    pub region: Option<RegionId>,
    pub range: Range<usize>,
}

/// All that decides a plan's steps.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlanDef {
    pub id: PlanId,
    pub program: ProgramId,
    pub inputs: Vec<Known>,
    /// Whether each output is also an input.
    pub aliased: Vec<bool>,
    pub owner: Payer,
}

/// A program with its tensors. It can be run any number of times.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LaunchDef {
    pub program: ProgramId,
    pub inputs: Vec<TensorId>,
    /// The values of the inputs that decide shapes, with their positions.
    pub shape_values: Vec<(usize, HostTensor)>,
    /// The state inputs and the donated ones.
    pub overwritten: Vec<TensorId>,
    /// If this is set, it alone of the state takes a failure.
    pub flag: Option<TensorId>,
    /// Each output is written in place, or allocated if it has no memory.
    pub outputs: Vec<TensorId>,
    /// The user whose plan it uses, and whose quota counts the plan's memory.
    pub plan_owner: Payer,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub launch: LaunchId,
    /// A plan's segments are asked for one by one, in their order, and only a plan of one segment can be repeated.
    pub segment: u32,
    pub times: u32,
    /// The estimated time of all the repeats together.
    pub estimate: Duration,
}

/// A graph after an edit, which may be the same one with other tensors bound.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GraphUpdate {
    pub old: GraphId,
    pub new: GraphId,
    /// The tensor that is bound to each input of the new graph, if any.
    pub bound: Vec<Option<TensorId>>,
    /// Whether each input decides a shape. With this and `outputs`, the worker's own thread need not decode the graph.
    pub decides_shape: Vec<bool>,
    pub outputs: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ProgramId {
    Gemm(Gemm),
    Graph(GraphId),
}

/// A program without what a plan takes as arguments.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Structure {
    Gemm { trans_a: bool, trans_b: bool, tf32: bool, output_dtype: Option<DType>, are_0_or_1: [[bool; 2]; 2] },
    Graph(GraphId),
}

impl Structure {
    pub fn of(program: ProgramId) -> Self {
        match program {
            ProgramId::Graph(graph) => Structure::Graph(graph),
            ProgramId::Gemm(gemm) => Structure::Gemm {
                trans_a: gemm.trans_a,
                trans_b: gemm.trans_b,
                tf32: gemm.tf32,
                output_dtype: gemm.output_dtype,
                are_0_or_1: [gemm.factor(), gemm.beta].map(|scalar| [scalar == 0.0, scalar == 1.0]),
            },
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromWorker {
    Started(Result<(DeviceInfo, MemoryReport)>),
    Done(u64, Result<Outcome>),
    /// A request failed before it reached the device, after it had taken this much of the worker's time.
    Refused(u64, Error, Duration),
    /// These plans have left the cache, or never reached it.
    PlansDropped(Vec<PlanId>),
    /// The last message of a worker whose device is beyond use.
    Dying(Error),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    pub device_time: Duration,
    /// The time for which the request kept other users from the device or the worker.
    pub bill: Duration,
    /// Whether a run found its plan in the cache.
    pub is_cache_hit: bool,
    pub detail: Detail,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Detail {
    #[default]
    None,
    Report(Box<Report>),
    Running(RunningGraph),
    Edited(Edited),
    Planned(Box<PlanSummary>),
}

/// What the front must know of a plan to run it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlanSummary {
    /// The memory that it takes beside its tensors and the libraries' workspace.
    pub scratch_bytes: u64,
    /// The estimated time of each segment.
    pub segments: Vec<Duration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub memory: MemoryReport,
    pub bytes_in_use: u64,
    pub tensors: u64,
    pub tensor_bytes: u64,
    /// Whether a run is on the device that is too long for an allocation to wait for.
    pub has_long_runs: bool,
    pub graphs: u64,
    pub cache: CacheCounters,
    pub streams: StreamCounters,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CacheCounters {
    pub plans: u64,
    pub instances: u64,
    pub bytes: u64,
    /// The part of `bytes` that can be evicted when a user needs memory.
    pub evictable_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
    pub instantiations: u64,
    pub updates: u64,
    pub direct_runs: u64,
    /// How often tuning has tried another algorithm for a GEMM.
    pub trials: u64,
    pub replays: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct StreamCounters {
    pub limit: u64,
    pub created: u64,
    pub busy: u64,
    pub loans: u64,
    pub waits: u64,
}

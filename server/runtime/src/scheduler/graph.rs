//! Registers a graph with the worker, and estimates the cost of running it.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::RandomState;
use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::ops::Gemm;
use telegpu_graph::{Graph, HostTensor, Known, Result, Stage, TensorSpec, ValueId};
use telegpu_ipc::SentGraph;
use telegpu_ipc::messages::{GraphId, GraphUpdate, Request, ToWorker};
use telegpu_shm::Payer;

use super::{DeviceTensor, Scheduler};
use crate::settings::Limits;
use crate::supervisor::Completion;
use crate::users::User;

/// The time assumed for a caller's own kernel. It is long enough that the kernel is measured before several
/// runs share a slice.
const UNKNOWN_KERNEL: Duration = Duration::from_millis(2);
const REMEMBERED_ESTIMATES: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// A graph that the worker knows. The worker drops the graph and its plans when this is dropped.
pub struct DeviceGraph {
    pub graph: Arc<Graph>,
    pub(crate) id: GraphId,
    /// A graph whose shapes depend on data runs as these.
    pub(super) stages: Option<Stages>,
    estimates: Mutex<LruCache<Vec<Known>, Arc<Estimate>, RandomState>>,
    pub(super) scheduler: Arc<Scheduler>,
}

/// A later stage can be held to the limits only once the data has decided its shapes.
pub(super) struct Stages {
    pub all: Vec<DeviceStage>,
    pub limits: Limits,
    pub max_reply_bytes: u64,
}

pub(super) struct DeviceStage {
    pub device: Arc<DeviceGraph>,
    /// The values of the whole graph that the stage's inputs and outputs stand for.
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

/// The outputs of one run of a program, and an estimate of its cost.
pub struct Estimate {
    pub outputs: Vec<TensorSpec>,
    pub time: Duration,
    /// A guess at the memory for the run's intermediate values, which only its plan knows.
    pub scratch_bytes: u64,
}

impl Scheduler {
    /// Sends a graph to the worker, with its stages if it has any.
    pub async fn graph(
        self: &Arc<Self>,
        graph: Arc<Graph>,
        limits: &Limits,
        max_reply_bytes: u64,
    ) -> Result<Arc<DeviceGraph>> {
        let mut all = Vec::new();
        for Stage { graph, inputs, outputs } in graph.stages() {
            all.push(DeviceStage { device: self.graph_without_stages(graph).await?, inputs, outputs });
        }
        let stages = graph.has_stages().then(|| Stages { all, limits: *limits, max_reply_bytes });
        self.define(graph, stages).await
    }

    pub(crate) async fn graph_without_stages(self: &Arc<Self>, graph: Graph) -> Result<Arc<DeviceGraph>> {
        self.define(Arc::new(graph), None).await
    }

    /// Other users' messages pass between the pieces of a large graph.
    async fn define(self: &Arc<Self>, graph: Arc<Graph>, stages: Option<Stages>) -> Result<Arc<DeviceGraph>> {
        // If the sending breaks off, dropping this makes the worker forget the pieces.
        let device = Arc::new(DeviceGraph {
            graph,
            id: GraphId(self.new_id()),
            stages,
            estimates: Mutex::new(LruCache::with_hasher(REMEMBERED_ESTIMATES, RandomState::default())),
            scheduler: self.clone(),
        });
        for (index, piece) in SentGraph::pieces_of(&device.graph).into_iter().enumerate() {
            if index > 0 {
                self.link.request(Payer::default(), Request::CatchUp, ()).wait().await?;
            }
            self.link.tell(&ToWorker::DefineGraph(device.id, piece));
        }
        Ok(device)
    }

    pub fn estimate_gemm(&self, gemm: Gemm, operands: &[TensorSpec]) -> Result<Arc<Estimate>> {
        let operands: Vec<_> = operands.iter().collect();
        let outputs = vec![gemm.shape(&operands)?.result];
        let time = self.info.rates.estimate(gemm.cost(&operands));
        Ok(Arc::new(Estimate { outputs, time, scratch_bytes: 0 }))
    }

    /// Has the worker update its cached instance of the graph `old` to the edited graph `new`.
    pub async fn update_graph(
        &self,
        user: &User,
        old: &DeviceGraph,
        new: &DeviceGraph,
        bound: &[Option<Arc<DeviceTensor>>],
    ) -> Completion {
        let bound = bound.iter().map(|tensor| tensor.as_ref().map(|tensor| tensor.id)).collect();
        let decides_shape =
            (0..new.graph.inputs().len()).map(|input| new.graph.decides_shape(input)).collect();
        let outputs = new.graph.outputs().len();
        let update = GraphUpdate { old: old.id, new: new.id, bound, decides_shape, outputs };
        // A failure to plan does not undo the edit. The next launch reports it.
        drop(self.plan_in_turn(user, Request::PlanEdit(update.clone())).await);
        let turn = self.launches.turn(user, new.planning_time()).await;
        self.link.request(user.payer(), Request::Edit(update), turn)
    }
}

impl DeviceGraph {
    pub fn evict_plans(&self) {
        self.scheduler.link.tell(&ToWorker::EvictPlansOf(self.id));
        self.stages.iter().flat_map(|stages| &stages.all).for_each(|stage| stage.device.evict_plans());
    }

    pub fn remembered_estimate(&self, inputs: &[Known]) -> Option<Arc<Estimate>> {
        self.estimates.lock().get(inputs).cloned()
    }

    /// Estimates a run with these inputs, from the cache if it can. No lock is held while it walks the graph,
    /// so other launches go on.
    pub fn estimate(&self, inputs: &[Known]) -> Result<Arc<Estimate>> {
        if let Some(estimate) = self.remembered_estimate(inputs) {
            return Ok(estimate);
        }
        let estimate = Arc::new(self.walk(inputs)?);
        // An inline value shares the bytes of its whole message, which must not be kept with it.
        let copy = |value: &HostTensor| HostTensor::from_bytes(value.spec().clone(), value.bytes().to_vec());
        let key = inputs.iter().map(|input| {
            Ok(Known { spec: input.spec.clone(), value: input.value.as_ref().map(copy).transpose()? })
        });
        let key = key.collect::<Result<_>>()?;
        self.estimates.lock().put(key, estimate.clone());
        Ok(estimate)
    }

    pub(super) fn planning_time(&self) -> Duration {
        Duration::from_micros(10) * self.graph.nodes().len() as u32
    }

    fn walk(&self, inputs: &[Known]) -> Result<Estimate> {
        let concrete = self.graph.concretize(inputs)?;
        let mut time = Duration::ZERO;
        let mut largest = 0;
        for (value, node) in self.graph.results().filter(|&(value, _)| concrete.values[value].value.is_none())
        {
            let result = concrete.spec(value);
            let cost = concrete.primitives[value]
                .cost(&Vec::from_iter(node.operands().map(|operand| concrete.spec(operand))), result);
            time = time
                .saturating_add(cost.map_or(UNKNOWN_KERNEL, |cost| self.scheduler.info.rates.estimate(cost)));
            largest = result.bytes().max(largest);
        }
        let scratch_bytes = largest.saturating_mul(self.graph.nodes().len().min(4) as u64);
        Ok(Estimate { outputs: concrete.output_specs(&self.graph), time, scratch_bytes })
    }
}

impl Drop for DeviceGraph {
    fn drop(&mut self) {
        self.scheduler.link.tell(&ToWorker::ForgetGraph(self.id));
    }
}

//! A graph that the worker knows, and what running it will take.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use lru::LruCache;
use parking_lot::Mutex;
use telegpu_graph::ops::{Gemm, Op};
use telegpu_graph::{Graph, Result, TensorSpec};
use telegpu_worker::messages::{GraphId, ToWorker};

use super::Scheduler;

const REMEMBERED_FORECASTS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

/// The worker drops the graph and its plans when this is dropped.
pub struct DeviceGraph {
    pub graph: Arc<Graph>,
    pub(super) id: GraphId,
    forecasts: Mutex<LruCache<Vec<TensorSpec>, Forecast>>,
    scheduler: Arc<Scheduler>,
}

/// What one run will make, and roughly how long it will take.
#[derive(Clone)]
pub struct Forecast {
    pub outputs: Vec<TensorSpec>,
    pub estimate: Duration,
    /// A guess at its intermediate values' memory.
    pub scratch_bytes: u64,
}

impl Scheduler {
    pub fn graph(self: &Arc<Self>, graph: Arc<Graph>) -> Arc<DeviceGraph> {
        let id = GraphId(self.new_id());
        self.link.tell(&ToWorker::DefineGraph(id, graph.clone()));
        Arc::new(DeviceGraph {
            graph,
            id,
            forecasts: Mutex::new(LruCache::new(REMEMBERED_FORECASTS)),
            scheduler: self.clone(),
        })
    }

    pub fn forecast_gemm(&self, gemm: Gemm, operands: &[TensorSpec]) -> Result<Forecast> {
        let operands: Vec<_> = operands.iter().collect();
        let result = gemm.shape(&operands)?.result;
        Ok(Forecast {
            estimate: self.estimate(&Op::Gemm(gemm), &operands, &result),
            scratch_bytes: 0,
            outputs: vec![result],
        })
    }

    fn estimate(&self, op: &Op, inputs: &[&TensorSpec], result: &TensorSpec) -> Duration {
        self.info.rates.estimate(result.dtype(), op.effort(inputs, result))
    }
}

impl DeviceGraph {
    pub fn forecast(&self, inputs: &[TensorSpec]) -> Result<Forecast> {
        self.forecasts.lock().try_get_or_insert_ref(inputs, || self.walk(inputs)).cloned()
    }

    fn walk(&self, inputs: &[TensorSpec]) -> Result<Forecast> {
        let specs = self.graph.value_specs(inputs)?;
        let estimates = self.graph.results().map(|(value, node)| {
            let inputs: Vec<_> = node.inputs.iter().map(|&input| &specs[input]).collect();
            self.scheduler.estimate(&node.op, &inputs, &specs[value])
        });
        let largest = specs[inputs.len()..].iter().map(TensorSpec::bytes).max().unwrap_or(0);
        Ok(Forecast {
            scratch_bytes: largest.saturating_mul(self.graph.nodes().len().min(4) as u64),
            estimate: estimates.fold(Duration::ZERO, Duration::saturating_add),
            outputs: self.graph.outputs().iter().map(|&value| specs[value].clone()).collect(),
        })
    }
}

impl Drop for DeviceGraph {
    fn drop(&mut self) {
        self.scheduler.link.tell(&ToWorker::ForgetGraph(self.id));
    }
}

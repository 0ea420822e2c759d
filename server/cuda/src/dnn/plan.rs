//! Turns a graph of cuDNN's operations into something that can be launched.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t;
use parking_lot::Mutex;
use telegpu_graph::Result;

use super::descriptor::{Descriptor, Handle};
use crate::api::{Status, dnn};
use crate::driver::Stream;

/// Makes plans. A launch must not wait for a plan that is being made, so each has a handle of its own.
pub struct Planner {
    pub handle: Mutex<Handle>,
    for_launches: Arc<Mutex<Handle>>,
}

pub struct ExecutionPlan {
    pub workspace_bytes: u64,
    descriptor: Descriptor,
    handle: Arc<Mutex<Handle>>,
}

/// Lists the configurations of engines that a heuristic finds for a graph, from the best on.
pub fn configurations(graph: &Descriptor, mode: cudnnBackendHeurMode_t) -> Result<Vec<Descriptor>> {
    Descriptor::new(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)?
        .with(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)?
        .with(CUDNN_ATTR_ENGINEHEUR_MODE, &mode)?
        .finished()?
        .get(CUDNN_ATTR_ENGINEHEUR_RESULTS, || Descriptor::new(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR))
}

impl Planner {
    pub fn new(for_launches: Arc<Mutex<Handle>>) -> Result<Self> {
        Ok(Self { handle: Mutex::new(Handle::new()?), for_launches })
    }

    pub fn build(&self, configuration: &Descriptor) -> Result<ExecutionPlan> {
        self.finish(|blank| blank.with(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration))
    }

    pub fn restore(&self, text: &[u8]) -> Result<ExecutionPlan> {
        self.finish(|blank| {
            blank.with_all(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, &[text, &[0]].concat())
        })
    }

    fn finish(&self, fill: impl FnOnce(Descriptor) -> Result<Descriptor>) -> Result<ExecutionPlan> {
        let handle = self.handle.lock();
        let blank = Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)?
            .with(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, &*handle)?;
        let descriptor = fill(blank)?.finished()?;
        let workspace_bytes = descriptor.number(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE)? as u64;
        Ok(ExecutionPlan { workspace_bytes, descriptor, handle: self.for_launches.clone() })
    }
}

impl ExecutionPlan {
    /// Returns what [`Planner::restore`] takes.
    pub fn text(&self) -> Result<Vec<u8>> {
        self.descriptor.get(CUDNN_ATTR_EXECUTION_PLAN_JSON_REPRESENTATION, || Ok(0))
    }

    /// # Safety
    /// Each id must come with the address of a tensor that is laid out as the plan's graph says.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        tensors: impl Iterator<Item = (i64, u64)>,
        workspace: u64,
    ) -> Result<()> {
        let (ids, addresses): (Vec<_>, Vec<_>) =
            tensors.map(|(id, address)| (id, address as *mut c_void)).unzip();
        let bindings = Descriptor::new(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)?
            .with_all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, &ids)?
            .with_all(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, &addresses)?
            .with(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, &(workspace as *mut c_void))?
            .finished()?;
        let handle = self.handle.lock();
        // SAFETY: every object is live, and the caller answers for the addresses.
        unsafe {
            dnn::cudnnSetStream(handle.0, stream.0.cast()).or_fail("take a stream")?;
            dnn::cudnnBackendExecute(handle.0, self.descriptor.0, bindings.0).or_fail("run a plan")
        }
    }
}

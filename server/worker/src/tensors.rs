//! The tensors on the device, and the running work that touches each.

use std::rc::{Rc, Weak};

use foldhash::HashMap;
use telegpu_compute::Backend;
use telegpu_graph::{Error, Result, TensorSpec, refuse};

use crate::messages::TensorId;
use crate::streams::JobRef;

pub struct Tensor<B: Backend> {
    pub spec: TensorSpec,
    pub buffer: Rc<B::Buffer>,
    writer: JobRef<B>,
    readers: Vec<JobRef<B>>,
}

/// A tensor whose last writer failed holds that failure in place of memory.
pub struct Tensors<B: Backend>(HashMap<TensorId, Result<Tensor<B>>>);

impl<B: Backend> Tensors<B> {
    pub fn new() -> Self {
        Self(HashMap::default())
    }

    pub fn count(&self) -> u64 {
        self.0.values().flatten().count() as u64
    }

    pub fn insert(&mut self, id: TensorId, spec: TensorSpec, buffer: Rc<B::Buffer>) {
        self.0.insert(id, Ok(Tensor { spec, buffer, writer: Weak::new(), readers: Vec::new() }));
    }

    pub fn spoil(&mut self, id: TensorId, cause: Error) {
        self.0.insert(id, Err(cause));
    }

    /// The memory itself goes once running work has let go of it.
    pub fn free(&mut self, id: TensorId) {
        self.0.remove(&id);
    }

    pub fn has_memory(&self, id: TensorId) -> bool {
        matches!(self.0.get(&id), Some(Ok(_)))
    }

    pub fn get(&self, id: TensorId) -> Result<&Tensor<B>> {
        match self.0.get(&id) {
            Some(tensor) => tensor.as_ref().map_err(Error::inherited),
            None => refuse!(Internal, "the worker has no {id:?}"),
        }
    }

    /// The running jobs that must finish before these tensors are read and written.
    pub fn conflicts(&self, reads: &[TensorId], writes: &[TensorId]) -> Vec<JobRef<B>> {
        let tensor = |id: &TensorId| self.0.get(id)?.as_ref().ok();
        let writers = reads.iter().chain(writes).filter_map(tensor).map(|tensor| &tensor.writer);
        let readers = writes.iter().filter_map(tensor).flat_map(|tensor| &tensor.readers);
        writers.chain(readers).filter(|job| job.strong_count() > 0).cloned().collect()
    }

    pub fn record(&mut self, job: &JobRef<B>, reads: &[TensorId], writes: &[TensorId]) {
        for id in reads {
            if let Some(Ok(tensor)) = self.0.get_mut(id) {
                tensor.readers.retain(|reader| reader.strong_count() > 0);
                tensor.readers.push(job.clone());
            }
        }
        for id in writes {
            if let Some(Ok(tensor)) = self.0.get_mut(id) {
                tensor.writer = job.clone();
                tensor.readers.clear();
            }
        }
    }
}

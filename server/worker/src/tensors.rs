//! The tensors on the device, and the running work that touches each.

use std::rc::{Rc, Weak};

use foldhash::HashMap;
use telegpu_compiler::Backend;
use telegpu_graph::{Error, Result, TensorSpec, refuse};
use telegpu_ipc::messages::TensorId;

use crate::streams::JobRef;
use crate::verdict::Verdict;

pub struct Tensor<B: Backend> {
    pub spec: TensorSpec,
    pub buffer: Rc<B::Buffer>,
    writer: JobRef<B>,
    readers: Vec<JobRef<B>>,
    /// The verdict on its last writer, if that could fail on the device.
    verdict: Option<Rc<Verdict>>,
}

/// The worker's tensors by id. A tensor whose last writer was refused holds that error in place of memory.
pub struct Tensors<B: Backend> {
    table: HashMap<TensorId, Result<Tensor<B>>>,
    /// How many tensors have memory, and their size. Both are kept up to date so that a report need not visit every user's tensors.
    count: u64,
    bytes: u64,
}

impl<B: Backend> Tensors<B> {
    pub fn new() -> Self {
        Self { table: HashMap::default(), count: 0, bytes: 0 }
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn insert(&mut self, id: TensorId, spec: TensorSpec, buffer: Rc<B::Buffer>) {
        self.bytes += spec.bytes();
        let old = self
            .table
            .insert(id, Ok(Tensor { spec, buffer, writer: Weak::new(), readers: Vec::new(), verdict: None }));
        self.count += 1;
        self.discard(old);
    }

    pub fn poison(&mut self, id: TensorId, cause: Error) {
        let old = self.table.insert(id, Err(cause));
        self.discard(old);
    }

    /// Forgets a tensor. Its memory is released once no running work uses it.
    pub fn free(&mut self, id: TensorId) {
        let old = self.table.remove(&id);
        self.discard(old);
    }

    fn discard(&mut self, old: Option<Result<Tensor<B>>>) {
        if let Some(Ok(tensor)) = old {
            self.count -= 1;
            self.bytes -= tensor.spec.bytes();
        }
    }

    pub fn has_memory(&self, id: TensorId) -> bool {
        matches!(self.table.get(&id), Some(Ok(_)))
    }

    pub fn get(&self, id: TensorId) -> Result<&Tensor<B>> {
        let Some(entry) = self.table.get(&id) else { refuse!(Internal, "the worker has no {id:?}") };
        let tensor = entry.as_ref().map_err(Error::inherited)?;
        match tensor.verdict.as_deref().and_then(Verdict::failure) {
            Some(cause) => Err(cause.inherited()),
            None => Ok(tensor),
        }
    }

    /// Returns the memory of tensors that are about to be overwritten, whatever became of their last writer.
    pub fn memory_of(&self, ids: &[TensorId]) -> Result<Vec<Rc<B::Buffer>>> {
        let memory = |id| match self.table.get(id) {
            Some(Ok(tensor)) => Ok(tensor.buffer.clone()),
            _ => refuse!(Internal, "{id:?} has no memory"),
        };
        ids.iter().map(memory).collect()
    }

    /// Returns the verdicts on these tensors' writers that are still open.
    pub fn open_verdicts(&self, ids: &[TensorId]) -> Vec<Rc<Verdict>> {
        let verdict = |id: &TensorId| self.table.get(id)?.as_ref().ok()?.verdict.as_ref();
        let mut verdicts =
            Vec::from_iter(ids.iter().filter_map(verdict).filter(|verdict| verdict.is_open()).cloned());
        verdicts.sort_unstable_by_key(Rc::as_ptr);
        verdicts.dedup_by_key(|verdict| Rc::as_ptr(verdict));
        verdicts
    }

    /// Makes these tensors fail if the work that has just been started does.
    pub fn set_verdict(&mut self, ids: &[TensorId], verdict: Option<&Rc<Verdict>>) {
        for id in ids {
            if let Some(Ok(tensor)) = self.table.get_mut(id) {
                tensor.verdict = verdict.cloned();
            }
        }
    }

    /// Returns the running jobs that must finish before these tensors are read and written.
    pub fn conflicts(&self, reads: &[TensorId], writes: &[TensorId]) -> Vec<JobRef<B>> {
        let tensor = |id: &TensorId| self.table.get(id)?.as_ref().ok();
        let writers = reads.iter().chain(writes).filter_map(tensor).map(|tensor| &tensor.writer);
        let readers = writes.iter().filter_map(tensor).flat_map(|tensor| &tensor.readers);
        let mut jobs = Vec::from_iter(writers.chain(readers).filter(|job| job.strong_count() > 0).cloned());
        // One job may have touched all of the tensors, and the device should wait for it only once.
        jobs.sort_unstable_by_key(Weak::as_ptr);
        jobs.dedup_by_key(|job| job.as_ptr());
        jobs
    }

    pub fn record(&mut self, job: &JobRef<B>, reads: &[TensorId], writes: &[TensorId]) {
        for id in reads {
            // One tensor may be given for any number of a run's inputs.
            if let Some(Ok(tensor)) = self.table.get_mut(id)
                && tensor.readers.last().is_none_or(|last| !last.ptr_eq(job))
            {
                // Finished jobs are pruned only when the list is full. Otherwise each run would scan the whole queue.
                if tensor.readers.len() == tensor.readers.capacity() {
                    tensor.readers.retain(|reader| reader.strong_count() > 0);
                    tensor.readers.reserve(tensor.readers.len());
                }
                tensor.readers.push(job.clone());
            }
        }
        for id in writes {
            if let Some(Ok(tensor)) = self.table.get_mut(id) {
                tensor.writer = job.clone();
                tensor.readers.clear();
            }
        }
    }
}

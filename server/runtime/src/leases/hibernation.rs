//! Turns a lease whose tensors are all parked into a snapshot, and fills a new lease from one.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use telegpu_graph::{Error, GrpcCode, Reason, Result};
use telegpu_proto::command::Command;

use super::Lease;
use super::handles::{KeptGraph, Resident};
use super::hazards::Hazards;
use super::snapshot::{Contents, SavedGraph, SavedTensor, Snapshot};

/// What a client that hears of a restart is told to wait before it tries again.
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Why a lease goes dormant.
#[derive(Clone, Copy)]
pub enum Occasion {
    /// It lapsed at this time.
    Lapse(SystemTime),
    LostWorker,
    Stop,
}

/// Tells a client that its lease is kept, and that it should try again until the lease is back.
pub fn wait_notice(why: impl std::fmt::Display) -> Error {
    Reason::Unreachable.error(format!("{why}. The lease is kept; try again")).with_retry_after(RETRY_AFTER)
}

pub fn restart_notice() -> Error {
    wait_notice("the server is stopping")
}

impl Lease {
    /// Ends this lease, and leaves a snapshot from which another goes on. It does nothing and returns `false` while a
    /// command is unanswered, or any of the lease is on the device.
    pub(crate) fn hibernate(&self, occasion: Occasion) -> bool {
        let mut stream = self.stream.lock();
        let mut handles = self.handles.lock();
        let is_quiet = stream.running.is_empty() && handles.memory.are_clear(true);
        if self.ending().is_some() || !is_quiet || self.has_kernel_variables() {
            return false;
        }
        let Some(contents) = handles.contents() else { return false };
        let now = SystemTime::now();
        let was_lapsed = self.life.is_lapsed.swap(false, SeqCst);
        let (lapses, notice) = match occasion {
            Occasion::Lapse(_) if !was_lapsed => return false,
            Occasion::Lapse(since) => {
                (since, Reason::Unreachable.error("the lease was not renewed, and is parked; try again"))
            }
            Occasion::LostWorker => {
                (now + self.limits.lease_ttl, wait_notice("the lease's worker is being replaced"))
            }
            Occasion::Stop => (now + self.limits.lease_ttl, restart_notice()),
        };
        let used = now - self.residence.unused_for();
        let snapshot = Snapshot { terms: self.terms.clone(), used, lapses, stream: stream.state(), contents };
        *self.life.snapshot.lock() = Some(snapshot);
        handles.clear();
        stream.freeze();
        stream.detach();
        self.finish(notice);
        true
    }

    /// A kernel's own variables live in the private worker, and a new one would quietly reset them.
    pub(crate) fn has_kernel_variables(&self) -> bool {
        self.kernels.as_ref().is_some_and(|kernels| kernels.have_variables())
    }

    /// Gives a new lease the contents of a snapshot. Its tensors stay parked until they are used.
    pub(crate) async fn fill_from(self: &Arc<Self>, snapshot: Snapshot) -> Result<()> {
        let Contents { tensors, graphs, failed_tensors, mut failed_graphs } = snapshot.contents;
        self.residence.earlier_idleness.get_or_init(|| snapshot.used.elapsed().unwrap_or_default());
        for graph in graphs {
            let handle = graph.handle;
            match self.in_background(self.clone().define_again(graph)).await {
                Ok(()) => {}
                // A new release or a lower limit may refuse a graph, which must not cost the rest of the lease.
                Err(cause) if is_lasting(&cause) => failed_graphs.push((handle, Arc::new(cause))),
                Err(cause) => return Err(cause),
            }
        }
        self.stream.lock().resume(snapshot.stream);
        let mut handles = self.handles.lock();
        for SavedTensor { handle, spec, values } in tensors {
            let tensor = self.residence.parked_tensor(spec, values);
            handles.tensors.insert(handle, Resident { tensor, hazards: Hazards::default() });
        }
        for (handle, cause) in failed_tensors {
            handles.tensors.fail(handle, &cause, true);
        }
        for (handle, cause) in failed_graphs {
            handles.graphs.fail(handle, &cause, true);
        }
        handles.settle();
        Ok(())
    }

    /// The bindings are not checked again, since one may name a tensor that has been freed since.
    async fn define_again(
        self: Arc<Self>,
        SavedGraph { handle, definition, bindings, .. }: SavedGraph,
    ) -> Result<()> {
        let command = Command::CreateGraph { graph: handle, definition, bindings: Default::default() };
        let checked =
            self.check_graph(&command).await?.ok_or_else(|| Error::internal("a graph was not checked"))?;
        let kept = KeptGraph::new(checked.device, checked.definition, bindings, checked.footprint);
        self.handles.lock().graphs.insert(handle, kept);
        Ok(())
    }
}

fn is_lasting(error: &Error) -> bool {
    error.grpc_code() == GrpcCode::InvalidArgument
        || matches!(error.reason(), Reason::LimitExceeded | Reason::Unsupported)
}

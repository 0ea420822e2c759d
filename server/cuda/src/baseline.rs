//! What a program that owns the GPU itself would do, for benchmarks to compare the server with.

use telegpu_compute::rig::{Job, Rig};
use telegpu_compute::{Backend, Work};
use telegpu_graph::{Graph, HostTensor, Result};

use crate::Cuda;
use crate::instance::Instance;
use crate::libraries::{Inventory, Library, Surroundings};
use crate::probe::examine_driver;

/// One graph with its inputs on one stream, with no event, queue or cache in between.
pub struct InProcess {
    instance: Instance,
    _job: Job<Cuda>,
    rig: Rig<Cuda>,
}

impl InProcess {
    pub fn new(graph: &Graph, inputs: &[HostTensor]) -> Result<Self> {
        let inventory =
            Inventory::search(&Surroundings::here(std::env::var_os("TELEGPU_LIBS").map(Into::into)));
        let driver =
            inventory.of(Library::Driver).next().map(|driver| examine_driver(&driver.path, &[], |_| ()));
        let rig = Rig::new(Cuda::open(&inventory.choose(driver.as_ref()), 0)?)?;
        let job = rig.prepare(graph, inputs)?;
        Ok(Self { instance: rig.backend.instantiate(&job.program, &job.bindings)?, _job: job, rig })
    }

    /// Launches the CUDA graph `times` in a row, then waits.
    pub fn launch(&self, times: u32) -> Result<()> {
        self.rig
            .backend
            .start(&self.rig.stream, Work::Replay { instance: &self.instance, times, status: None })?;
        self.rig.stream.synchronize()
    }
}

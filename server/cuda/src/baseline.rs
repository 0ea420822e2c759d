//! What a program that owns the GPU itself would do, for benchmarks to compare the server with.

use telegpu_compiler::harness::{Harness, Job};
use telegpu_compiler::{Backend, Work};
use telegpu_graph::{Graph, HostTensor, Result};

use crate::Cuda;
use crate::driver::Stream;
use crate::instance::Instance;
use crate::libraries::{Inventory, Library, Surroundings};
use crate::probe::examine_driver;
use crate::program::Options;

/// One graph on one or more streams, with no event, queue or cache in between.
pub struct InProcess {
    lanes: Vec<Lane>,
    harness: Harness<Cuda>,
}

/// Each stream has its own instance and tensors, so that the streams' launches are independent.
struct Lane {
    instance: Instance,
    stream: Stream,
    _job: Job<Cuda>,
}

impl InProcess {
    pub fn new(graph: &Graph, inputs: &[HostTensor], streams: usize) -> Result<Self> {
        let inventory =
            Inventory::search(&Surroundings::here(std::env::var_os("TELEGPU_LIBS").map(Into::into)));
        let driver =
            inventory.of(Library::Driver).next().map(|driver| examine_driver(&driver.path, &[], |_| ()));
        let harness = Harness::new(Cuda::open(&inventory.choose(driver.as_ref()), 0, Options::default())?)?;
        let lane = |_| {
            let job = harness.prepare(graph, inputs)?;
            let instance = harness.backend.instantiate(&job.program, &job.bindings)?;
            Ok(Lane { instance, stream: harness.backend.stream()?, _job: job })
        };
        Ok(Self { lanes: (0..streams).map(lane).collect::<Result<_>>()?, harness })
    }

    /// Launches the CUDA graph this many times, on the streams in turn, and then waits.
    pub fn launch(&self, times: usize) -> Result<()> {
        for Lane { instance, stream, .. } in self.lanes.iter().cycle().take(times) {
            self.harness.backend.start(stream, Work::Replay { instance, times: 1, status: None })?;
        }
        self.lanes.iter().try_for_each(|lane| lane.stream.synchronize())
    }
}

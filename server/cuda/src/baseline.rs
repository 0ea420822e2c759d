//! What a program that owns the GPU itself would do, for benchmarks to compare the server with.

use std::rc::Rc;
use std::sync::Arc;

use telegpu_compute::plan::Plan;
use telegpu_compute::{Backend, Bindings, Ledger, Work};
use telegpu_graph::{Graph, HostTensor, Reason, Result};
use telegpu_shm::Region;

use crate::Cuda;
use crate::driver::{DeviceBuffer, Stream};
use crate::instance::Instance;
use crate::program::Program;

/// One graph with its inputs on one stream, with no event, queue or cache in between.
pub struct InProcess {
    instance: Instance,
    program: Rc<Program>,
    bindings: Bindings<DeviceBuffer>,
    stream: Stream,
    cuda: Cuda,
}

impl InProcess {
    pub fn new(graph: &Graph, inputs: &[HostTensor]) -> Result<Self> {
        let internal = |error: std::io::Error| Reason::Internal.error(error.to_string());
        let largest = inputs.iter().map(|input| input.bytes().len()).fold(1, usize::max);
        let arena = Arc::new(Region::create("telegpu-baseline", largest).map_err(internal)?);
        let cuda = Cuda::open(0, arena.clone())?;
        let stream = cuda.stream()?;
        let allocate = |bytes| {
            let buffer =
                Ledger::new(bytes).charge(bytes).map(|charge| cuda.allocate(charge)).transpose()?.flatten();
            buffer
                .map(Rc::new)
                .ok_or_else(|| Reason::OutOfMemory.error("the baseline does not fit on the device"))
        };
        let upload = |input: &HostTensor| {
            let buffer = allocate(input.spec().bytes())?;
            arena.write(0, input.bytes()).map_err(internal)?;
            cuda.start(&stream, Work::Write { buffer: &buffer, offset: 0, arena: 0..input.bytes().len() })?;
            stream.synchronize().map(|()| buffer)
        };

        let specs: Vec<_> = inputs.iter().map(|input| input.spec().clone().into()).collect();
        let plan = Arc::new(Plan::new(graph, &specs, &vec![false; graph.outputs().len()])?);
        let compiled = cuda.compile(plan.clone())?;
        let bindings = Bindings {
            inputs: inputs.iter().map(upload).collect::<Result<_>>()?,
            outputs: plan.outputs.iter().map(|spec| allocate(spec.bytes())).collect::<Result<_>>()?,
            scratch: plan.scratch_bytes.iter().map(|&bytes| allocate(bytes)).collect::<Result<_>>()?,
            workspace: allocate(compiled.workspace_bytes)?,
            scalars: plan.scalars.as_slice().into(),
        };
        cuda.start(
            &stream,
            Work::Run { program: &compiled.program, bindings: &bindings, tasks: 0..plan.setup },
        )?;
        let instance = cuda.instantiate(&compiled.program, &bindings)?;
        Ok(Self { instance, program: compiled.program, bindings, stream, cuda })
    }

    /// Makes the library calls `times` in a row, then waits.
    pub fn call(&self, times: u32) -> Result<()> {
        (0..times).try_for_each(|_| {
            self.cuda.start(
                &self.stream,
                Work::Run {
                    program: &self.program,
                    bindings: &self.bindings,
                    tasks: self.program.plan.body(),
                },
            )
        })?;
        self.stream.synchronize()
    }

    /// Launches the CUDA graph `times` in a row, then waits.
    pub fn launch(&self, times: u32) -> Result<()> {
        self.cuda.start(&self.stream, Work::Replay { instance: &self.instance, times, status: None })?;
        self.stream.synchronize()
    }
}

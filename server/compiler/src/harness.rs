//! Drives a back end directly, one piece of work at a time, which is all that self-tests and baselines need.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::{Error, Graph, HostTensor, Reason, Result, Size, TensorSpec};
use telegpu_shm::Region;

use crate::ir::Plan;
use crate::{Backend, Bindings, Compiler, Ledger, Work};

pub const ARENA_BYTES: usize = 16 << 20;

pub struct Harness<B: Backend> {
    pub stream: B::Stream,
    pub pinned: B::Pinned,
    pub backend: B,
    arena: Arc<Region>,
}

/// A graph, planned as one segment, with its buffers.
pub struct Job<B: Backend> {
    pub program: B::Program,
    pub bindings: Bindings<B::Buffer>,
    plan: Plan,
}

impl<B: Backend> Job<B> {
    pub fn body(&self) -> Work<'_, B> {
        Work::Run { program: &self.program, bindings: &self.bindings, tasks: self.plan.segments[0].body() }
    }
}

impl<B: Backend> Harness<B> {
    pub fn new(backend: B) -> Result<Self> {
        let arena = Arc::new(Region::create("telegpu-harness", ARENA_BYTES).map_err(Error::internal)?);
        Ok(Self {
            stream: backend.stream()?,
            pinned: backend.pin(arena.clone(), 0..ARENA_BYTES)?,
            backend,
            arena,
        })
    }

    /// Waits for the work, and gives its time on the device.
    pub fn finish(&self, work: Work<'_, B>) -> Result<Duration> {
        let fence = self.backend.enqueue(&self.stream, &[], work)?;
        loop {
            match self.backend.poll(&fence)? {
                Some(finished) => return Ok(finished.device_time),
                None => std::thread::sleep(Duration::from_micros(20)),
            }
        }
    }

    pub fn allocate(&self, bytes: u64) -> Result<Rc<B::Buffer>> {
        let buffer = Ledger::new(bytes, None).charge(bytes).map(|charge| self.backend.allocate(charge));
        let no_room = || Reason::OutOfMemory.error(format!("the device has no room for {}", Size(bytes)));
        buffer.transpose()?.flatten().map(Rc::new).ok_or_else(no_room)
    }

    pub fn write(&self, buffer: &B::Buffer, bytes: &[u8]) -> Result<()> {
        bytes.chunks(ARENA_BYTES).zip((0..).step_by(ARENA_BYTES)).try_for_each(|(chunk, offset)| {
            self.arena.write(0, chunk).map_err(Error::internal)?;
            self.finish(Work::Write { buffer, offset, host: &self.pinned, range: 0..chunk.len() }).map(drop)
        })
    }

    pub fn read(&self, buffer: &B::Buffer, spec: &TensorSpec) -> Result<HostTensor> {
        let mut bytes = vec![0; spec.bytes() as usize];
        for (chunk, offset) in bytes.chunks_mut(ARENA_BYTES).zip((0..).step_by(ARENA_BYTES)) {
            // What an earlier write left here must not pass for an answer.
            self.arena.write(0, chunk).map_err(Error::internal)?;
            self.finish(Work::Read { buffer, offset, host: &self.pinned, range: 0..chunk.len() })?;
            self.arena.read(0, chunk).map_err(Error::internal)?;
        }
        HostTensor::from_bytes(spec.clone(), bytes)
    }

    /// Uploads the inputs and computes the constants.
    pub fn prepare(&self, graph: &Graph, inputs: &[HostTensor]) -> Result<Job<B>> {
        let upload = |input: &HostTensor| {
            let buffer = self.allocate(input.spec().bytes())?;
            self.write(&buffer, input.bytes()).map(|()| buffer)
        };
        let specs: Vec<_> = inputs.iter().map(|input| input.spec().clone().into()).collect();
        let compiler = self.backend.compiler();
        let plan = compiler.plan(graph, &specs, &vec![false; graph.outputs().len()])?;
        let compiled = self.backend.load(compiler.compile(&plan)?.remove(0))?;
        let bindings = Bindings {
            inputs: inputs.iter().map(upload).collect::<Result<_>>()?,
            outputs: plan.outputs.iter().map(|spec| self.allocate(spec.bytes())).collect::<Result<_>>()?,
            scratch: plan.scratch_bytes.iter().map(|&bytes| self.allocate(bytes)).collect::<Result<_>>()?,
            workspace: self.allocate(compiled.workspace_bytes)?,
            scalars: plan.scalars.as_slice().into(),
        };
        self.finish(Work::Run {
            program: &compiled.program,
            bindings: &bindings,
            tasks: 0..plan.segments[0].setup,
        })?;
        Ok(Job { program: compiled.program, bindings, plan })
    }

    /// The graph's first output.
    pub fn result(&self, job: &Job<B>) -> Result<HostTensor> {
        self.read(&job.bindings.outputs[0], &job.plan.outputs[0])
    }
}

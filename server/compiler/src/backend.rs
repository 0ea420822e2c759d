//! The interface between the worker and a device.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use telegpu_graph::device::{DeviceInfo, KernelImage, MemoryReport};
use telegpu_graph::inspection::{KernelSource, RunningNode};
use telegpu_graph::ops::{AttentionShape, Convolution};
use telegpu_graph::{DType, Graph, Known, Result};
use telegpu_shm::Region;

use crate::Charge;
use crate::ir::{Place, Plan};
use crate::ops::Library;

/// The part of a back end that prepares plans. It runs nothing on the device, so any thread may use it.
pub trait Compiler: Send + Sync + 'static {
    /// A segment with its kernels compiled, and its libraries' algorithms chosen.
    type Code: Send + 'static;

    /// Whether a plan may hold that attention as one step.
    fn has_attention(&self, _: &AttentionShape, _: DType) -> bool {
        false
    }

    /// Whether a plan may hold that convolution as one step.
    fn has_convolution(&self, _: &Convolution) -> bool {
        false
    }

    /// Returns the code of each of the plan's segments.
    fn compile(&self, plan: &Plan) -> Result<Vec<Self::Code>>;

    /// Plans a graph with the steps that this back end has. `aliased` marks the outputs that are also inputs.
    fn plan(&self, graph: &Graph, inputs: &[Known], aliased: &[bool]) -> Result<Plan> {
        let library = Library {
            has_attention: &|shape, dtype| self.has_attention(shape, dtype),
            has_convolution: &|shape| self.has_convolution(shape),
        };
        Plan::new(graph, inputs, aliased, library)
    }
}

/// One device, driven by one thread. Work on a stream runs in order, and streams overlap.
///
/// The caller keeps every buffer and instance alive until the work that uses it has finished.
pub trait Backend: Sized + 'static {
    type Compiler: Compiler;
    type Buffer: Buffer;
    /// Shared host memory that the device can copy from and to. Dropping it waits for running work.
    type Pinned;
    type Stream;
    /// A segment with its kernels loaded.
    type Program;
    /// A program with its addresses and scalars frozen in, so that it starts with one call.
    type Instance;
    /// Marks the end of one piece of work.
    type Fence;

    fn describe(&self) -> DeviceInfo;

    /// Fails only when the device is beyond use.
    fn memory(&self) -> Result<MemoryReport>;

    /// The contents are unspecified. `None` means that the device has no room.
    fn allocate(&self, charge: Charge) -> Result<Option<Self::Buffer>>;

    fn pin(&self, region: Arc<Region>, range: Range<usize>) -> Result<Self::Pinned>;

    /// Hands pooled memory back to the driver.
    fn trim(&self) -> Result<()>;

    fn stream(&self) -> Result<Self::Stream>;

    /// Makes a caller's kernel known under `id`, for as long as the worker lives. `pay` is asked for its
    /// code, globals and local memory, before each is allocated.
    fn load_kernel(
        &self,
        id: u64,
        image: &KernelImage,
        pay: &dyn Fn(u64, &str) -> Result<Charge>,
    ) -> Result<()>;

    fn compiler(&self) -> &Arc<Self::Compiler>;

    fn load(&self, code: <Self::Compiler as Compiler>::Code) -> Result<Compiled<Self::Program>>;

    /// Captures the segment's body.
    fn instantiate(
        &self,
        program: &Self::Program,
        bindings: &Bindings<Self::Buffer>,
    ) -> Result<Self::Instance>;

    /// The instance's nodes, each with the task that it belongs to.
    fn nodes(&self, instance: &Self::Instance) -> Result<Vec<(usize, RunningNode)>>;

    /// The source of the program's kernels, as far as the back end wrote or holds it.
    fn sources(&self, _: &Self::Program) -> Vec<KernelSource> {
        Vec::new()
    }

    /// Says, in sentences for the caller, where the program takes a slower way than it could.
    fn notes(&self, _: &Self::Program) -> Vec<String> {
        Vec::new()
    }

    /// Whether a library offers an algorithm for one of the program's steps that has not been timed yet.
    fn has_untried_algorithms(&self, _: &Self::Program) -> bool {
        false
    }

    /// Times one such algorithm against the best so far, on operands of its own, and waits for that. It takes a few
    /// milliseconds, and nothing else may be running.
    fn try_an_algorithm(&self, _: &Self::Program, _: Allocate<Self::Buffer>) -> Result<()> {
        Ok(())
    }

    /// Returns the program with the quicker algorithms that have been found since it was loaded, if there are any.
    fn retune(&self, _: &Self::Program) -> Option<Compiled<Self::Program>> {
        None
    }

    /// Gives an instance other bindings, or another program of the same topology, for later launches.
    /// `false` means that it must be instantiated again.
    fn update(
        &self,
        instance: &Self::Instance,
        program: &Self::Program,
        bindings: &Bindings<Self::Buffer>,
    ) -> Result<bool>;

    /// Starts `work` once the stream's earlier work and all of `after` have finished.
    /// If this fails, none of `work` is still running.
    fn enqueue(
        &self,
        stream: &Self::Stream,
        after: &[&Self::Fence],
        work: Work<'_, Self>,
    ) -> Result<Self::Fence>;

    /// `None` while the work runs. Fails only when the device is beyond use.
    fn poll(&self, fence: &Self::Fence) -> Result<Option<Finished>>;
}

/// Allocates a buffer of that many bytes, at the cost of the user whose request is at hand.
pub type Allocate<'a, B> = &'a dyn Fn(u64) -> Result<Rc<B>>;

pub trait Buffer {
    /// Tells live buffers apart. A freed buffer's address may come back.
    fn address(&self) -> u64;
}

#[derive(Clone, Copy, Debug)]
pub struct Finished {
    pub device_time: Duration,
    pub bad_index: Option<BadIndex>,
}

#[derive(Clone, Copy, Debug)]
pub struct BadIndex {
    /// A position among the plan's checks.
    pub check: usize,
    pub index: i64,
}

pub struct Compiled<P> {
    pub program: P,
    pub workspace_bytes: u64,
    /// The host memory that the program holds beside its segment.
    pub host_bytes: u64,
}

pub enum Work<'a, B: Backend> {
    /// Copies a range of a region, which lies in its pinned part, to `offset` in a buffer.
    Write { buffer: &'a B::Buffer, offset: u64, host: &'a B::Pinned, range: Range<usize> },
    /// Copies from `offset` in a buffer to a range of a region, which lies in its pinned part.
    Read { buffer: &'a B::Buffer, offset: u64, host: &'a B::Pinned, range: Range<usize> },
    /// Runs some of a segment's tasks, one after another.
    Run { program: &'a B::Program, bindings: &'a Bindings<B::Buffer>, tasks: Range<usize> },
    /// `status` is the instance's last scratch buffer, if its plan has checks.
    Replay { instance: &'a B::Instance, times: u32, status: Option<&'a B::Buffer> },
}

/// The buffers and scalars that a plan's steps refer to.
pub struct Bindings<B> {
    pub inputs: Vec<Rc<B>>,
    pub outputs: Vec<Rc<B>>,
    pub scratch: Vec<Rc<B>>,
    pub workspace: Rc<B>,
    pub scalars: Rc<[f64]>,
}

impl<B> Bindings<B> {
    pub fn buffer(&self, place: Place) -> &B {
        match place {
            Place::Input(index) => &self.inputs[index],
            Place::Output(index) => &self.outputs[index],
            Place::Scratch(index) => &self.scratch[index],
            Place::Workspace => &self.workspace,
        }
    }
}

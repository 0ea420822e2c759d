//! The line between the worker and a device.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use telegpu_graph::Result;

use crate::plan::{Place, Plan};
use crate::{Charge, DeviceInfo, MemoryReport};

/// One device, driven by one thread. Work on a stream runs in order, and streams overlap.
///
/// The caller keeps every buffer and instance alive until the work that uses it has finished.
pub trait Backend: Sized {
    type Buffer: Buffer;
    type Stream;
    /// A plan with its kernels chosen.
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

    /// Hands pooled memory back to the driver.
    fn trim(&self) -> Result<()>;

    fn stream(&self) -> Result<Self::Stream>;

    fn compile(&self, plan: Plan) -> Result<Compiled<Self::Program>>;

    fn instantiate(
        &self,
        program: &Self::Program,
        bindings: &Bindings<Self::Buffer>,
    ) -> Result<Self::Instance>;

    /// Rebinds an instance for later launches. `false` means that it must be instantiated again.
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

    /// The work's time on the device, once it has finished. Fails only when the device is beyond use.
    fn poll(&self, fence: &Self::Fence) -> Result<Option<Duration>>;
}

pub trait Buffer {
    /// Tells live buffers apart. A freed buffer's address may come back.
    fn address(&self) -> u64;
}

pub struct Compiled<P> {
    pub program: P,
    pub workspace_bytes: u64,
}

pub enum Work<'a, B: Backend> {
    /// Copies a range of the arena to `offset` in a buffer.
    Write {
        buffer: &'a B::Buffer,
        offset: u64,
        arena: Range<usize>,
    },
    /// Copies from `offset` in a buffer to a range of the arena.
    Read {
        buffer: &'a B::Buffer,
        offset: u64,
        arena: Range<usize>,
    },
    Run {
        program: &'a B::Program,
        bindings: &'a Bindings<B::Buffer>,
    },
    Replay {
        instance: &'a B::Instance,
        times: u32,
    },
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
        }
    }
}

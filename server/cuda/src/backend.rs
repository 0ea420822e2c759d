//! [`Backend`] for one NVIDIA device.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use telegpu_compute::plan::Plan;
use telegpu_compute::{Backend, Bindings, Charge, Compiled, DeviceInfo, MemoryReport, Work};
use telegpu_graph::Result;
use telegpu_shm::Region;

use crate::driver::{Device, DeviceBuffer, Event, Graph, GraphExec, PinnedArena, Pool, Stream};
use crate::program::{Program, Toolbox};

/// From this size on, asking the driver for its free memory costs little beside the work to come.
const ASK_FIRST_BYTES: u64 = 256 << 20;

pub struct Cuda {
    info: DeviceInfo,
    toolbox: Toolbox,
    pool: Rc<Pool>,
    arena: PinnedArena,
    /// Only records, so a capture never disturbs a stream that is lent out.
    capture_stream: Stream,
    timers: RefCell<Vec<Fence>>,
    device: Device,
}

struct Timer {
    start: Event,
    end: Event,
}

/// Two events around a piece of work. They are used again once this is dropped.
pub struct Fence(Rc<Timer>);

impl Cuda {
    /// Makes the device's context current on this thread.
    pub fn open(ordinal: u32, arena: Arc<Region>) -> Result<Self> {
        let device = Device::open(ordinal)?;
        Ok(Self {
            info: device.describe()?,
            toolbox: Toolbox::load(&device)?,
            pool: Pool::new(&device)?,
            arena: PinnedArena::register(&device, arena)?,
            capture_stream: Stream::new(&device)?,
            timers: RefCell::default(),
            device,
        })
    }

    fn fence(&self) -> Result<Fence> {
        let mut timers = self.timers.borrow_mut();
        if let Some(idle) = timers.iter().find(|timer| Rc::strong_count(&timer.0) == 1) {
            return Ok(Fence(idle.0.clone()));
        }
        let timer = Rc::new(Timer { start: Event::new(&self.device)?, end: Event::new(&self.device)? });
        timers.push(Fence(timer.clone()));
        Ok(Fence(timer))
    }

    fn capture(&self, program: &Program, bindings: &Bindings<DeviceBuffer>) -> Result<Graph> {
        Graph::capture(&self.capture_stream, || self.toolbox.launch(&self.capture_stream, program, bindings))
    }

    pub(crate) fn start(&self, stream: &Stream, work: Work<'_, Self>) -> Result<()> {
        match work {
            Work::Write { arena, .. } | Work::Read { arena, .. } if arena.is_empty() => Ok(()),
            Work::Write { buffer, offset, arena } => self.arena.write_to(stream, arena, buffer, offset),
            Work::Read { buffer, offset, arena } => self.arena.read_from(stream, arena, buffer, offset),
            Work::Run { program, bindings } => self.toolbox.launch(stream, program, bindings),
            Work::Replay { instance, times } => (0..times).try_for_each(|_| instance.launch(stream)),
        }
    }
}

impl Backend for Cuda {
    type Buffer = DeviceBuffer;
    type Stream = Stream;
    type Program = Program;
    type Instance = GraphExec;
    type Fence = Fence;

    fn describe(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn memory(&self) -> Result<MemoryReport> {
        let ((free, total), pooled) = (self.device.memory()?, self.pool.idle_bytes()?);
        Ok(MemoryReport { total, free: free + pooled, pooled })
    }

    fn allocate(&self, charge: Charge) -> Result<Option<DeviceBuffer>> {
        // A pool takes all that the card has before it gives up, which starves other programs.
        if charge.bytes() >= ASK_FIRST_BYTES && charge.bytes() > self.memory()?.free {
            return Ok(None);
        }
        let buffer = self.pool.allocate(charge)?;
        if buffer.is_none() {
            self.pool.trim()?;
        }
        Ok(buffer)
    }

    fn trim(&self) -> Result<()> {
        self.pool.trim()
    }

    fn stream(&self) -> Result<Stream> {
        Stream::new(&self.device)
    }

    fn compile(&self, plan: Plan) -> Result<Compiled<Program>> {
        self.toolbox.compile(plan)
    }

    fn instantiate(&self, program: &Program, bindings: &Bindings<DeviceBuffer>) -> Result<GraphExec> {
        self.capture(program, bindings)?.instantiate()
    }

    fn update(
        &self,
        instance: &GraphExec,
        program: &Program,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<bool> {
        instance.update(&self.capture(program, bindings)?)
    }

    fn enqueue(&self, stream: &Stream, after: &[&Fence], work: Work<'_, Self>) -> Result<Fence> {
        let fence = self.fence()?;
        after.iter().try_for_each(|earlier| stream.wait_for(&earlier.0.end))?;
        stream.record(&fence.0.start)?;
        match self.start(stream, work).and_then(|()| stream.record(&fence.0.end)) {
            Ok(()) => Ok(fence),
            Err(error) => stream.synchronize().and(Err(error)),
        }
    }

    fn poll(&self, Fence(timer): &Fence) -> Result<Option<Duration>> {
        timer.end.has_happened()?.then(|| timer.end.since(&timer.start)).transpose()
    }
}

//! [`Backend`] for one NVIDIA device.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use telegpu_compiler::{Allocate, Backend, Bindings, Charge, Compiled, Finished, Work};
use telegpu_graph::Result;
use telegpu_graph::device::{DeviceInfo, KernelImage, MemoryReport};
use telegpu_graph::inspection::{KernelSource, RunningNode};
use telegpu_shm::Region;

use crate::code::{Code, CudaCompiler};
use crate::driver::{Device, DeviceBuffer, Event, PinnedRange, Pool, Stream};
use crate::instance::{Instance, Recorder};
use crate::libraries::Selection;
use crate::program::{Launcher, Options, Program};
use crate::rates;
use crate::timing::{Circumstances, Fence, Timers};
use crate::tuning::{Bench, LONGEST_CALL};

/// From this size on, asking the driver for its free memory costs little beside the work to come.
const ASK_FIRST_BYTES: u64 = 256 << 20;

pub struct Cuda {
    info: DeviceInfo,
    launcher: Launcher,
    pool: Rc<Pool>,
    /// It is never lent out, so a capture or a trial of an algorithm disturbs no run.
    capture_stream: Stream,
    timers: Timers,
    /// The end of the latest work with exclusive tasks, which the next such work waits for.
    exclusive_end: Event,
    /// Whether the device's memory is the host's.
    is_integrated: bool,
    device: Device,
}

impl Cuda {
    /// Makes the device's context current on this thread.
    pub fn open(selection: &Selection, ordinal: u32, options: Options) -> Result<Self> {
        let device = Device::open(selection, ordinal)?;
        Ok(Self {
            info: device.card.describe()?,
            launcher: Launcher::new(&device, selection, options)?,
            pool: Pool::new(&device)?,
            capture_stream: Stream::new(&device)?,
            timers: Timers::new(&device)?,
            exclusive_end: Event::new(&device)?,
            is_integrated: device.card.is_integrated()?,
            device,
        })
    }

    /// Times a GEMM in each type, which gives the scheduler's estimates this card's real speed.
    pub fn with_measured_rates(mut self) -> Result<Self> {
        self.info.rates = rates::measure(&self.device, &self.launcher, &self.pool, self.info.rates)?;
        Ok(self)
    }

    /// Says what kind of image kernels are compiled to.
    pub fn kind_of_images(&self) -> String {
        self.launcher.compiler.images.kind()
    }

    fn recorder(&self) -> Recorder<'_> {
        Recorder { launcher: &self.launcher, stream: &self.capture_stream }
    }

    /// Returns a task that has an algorithm left to try, with its estimated time.
    fn untuned_task(&self, program: &Program) -> Option<(usize, Duration)> {
        let calls = program.segment.body().filter(|&task| program.tasks[task].calls_a_library());
        let mut estimated =
            calls.map(|task| (task, self.info.rates.estimate(program.segment.tasks[task].step.cost())));
        estimated.find(|&(task, estimate)| {
            estimate <= LONGEST_CALL && self.launcher.has_untried_algorithms(&program.tasks[task])
        })
    }

    pub(crate) fn start(&self, stream: &Stream, work: Work<'_, Self>) -> Result<()> {
        match work {
            Work::Write { range, .. } | Work::Read { range, .. } if range.is_empty() => Ok(()),
            Work::Write { buffer, offset, host, range } => host.write_to(stream, range, buffer, offset),
            Work::Read { buffer, offset, host, range } => host.read_from(stream, range, buffer, offset),
            Work::Run { program, bindings, mut tasks } => {
                tasks.try_for_each(|task| self.launcher.launch(stream, program, task, bindings))
            }
            Work::Replay { instance, times, .. } => (0..times).try_for_each(|_| instance.exec.launch(stream)),
        }
    }
}

impl Backend for Cuda {
    type Compiler = CudaCompiler;
    type Buffer = DeviceBuffer;
    type Pinned = PinnedRange;
    type Stream = Stream;
    type Program = Rc<Program>;
    type Instance = Instance;
    type Fence = Fence;

    fn describe(&self) -> DeviceInfo {
        self.info.clone()
    }

    fn memory(&self) -> Result<MemoryReport> {
        let (free, total) = self.device.memory()?;
        let pooled = self.pool.idle_bytes()?;
        Ok(MemoryReport { total, free: free + pooled, pooled })
    }

    fn allocate(&self, charge: Charge) -> Result<Option<DeviceBuffer>> {
        // A pool takes all that the card has before it gives up, which starves other programs.
        // An integrated device counts the host's page cache as used, so only trying tells whether it has room.
        let asks_first = charge.bytes() >= ASK_FIRST_BYTES && !self.is_integrated;
        if asks_first && charge.bytes() > self.memory()?.free {
            return Ok(None);
        }
        let buffer = self.pool.allocate(charge)?;
        if buffer.is_none() {
            self.pool.trim()?;
        }
        Ok(buffer)
    }

    fn pin(&self, region: Arc<Region>, range: Range<usize>) -> Result<PinnedRange> {
        PinnedRange::register(&self.device, region, range)
    }

    fn trim(&self) -> Result<()> {
        self.pool.trim()
    }

    fn stream(&self) -> Result<Stream> {
        Stream::new(&self.device)
    }

    fn load_kernel(
        &self,
        id: u64,
        image: &KernelImage,
        pay: &dyn Fn(u64, &str) -> Result<Charge>,
    ) -> Result<()> {
        self.launcher.load_kernel(&self.device, id, image, pay)
    }

    fn compiler(&self) -> &Arc<CudaCompiler> {
        &self.launcher.compiler
    }

    fn load(&self, code: Code) -> Result<Compiled<Rc<Program>>> {
        self.launcher.load(&self.device, code)
    }

    fn instantiate(&self, program: &Rc<Program>, bindings: &Bindings<DeviceBuffer>) -> Result<Instance> {
        self.recorder().instantiate(program, bindings)
    }

    fn nodes(&self, instance: &Instance) -> Result<Vec<(usize, RunningNode)>> {
        self.recorder().describe(instance)
    }

    fn sources(&self, program: &Rc<Program>) -> Vec<KernelSource> {
        program
            .kernels
            .sources()
            .map(|source| KernelSource { kernel: source.name.clone(), text: source.own_text() })
            .collect()
    }

    fn notes(&self, program: &Rc<Program>) -> Vec<String> {
        program.notes.iter().map(|&note| note.to_owned()).collect()
    }

    fn has_untried_algorithms(&self, program: &Rc<Program>) -> bool {
        self.untuned_task(program).is_some()
    }

    fn try_an_algorithm(&self, program: &Rc<Program>, allocate: Allocate<DeviceBuffer>) -> Result<()> {
        let Some((task, estimate)) = self.untuned_task(program) else { return Ok(()) };
        let bench = Bench { device: &self.device, stream: &self.capture_stream, allocate, estimate };
        self.launcher.try_an_algorithm(&program.segment.tasks[task].step, &program.tasks[task], &bench)
    }

    fn retune(&self, program: &Rc<Program>) -> Option<Compiled<Rc<Program>>> {
        self.launcher.retune(program)
    }

    fn update(
        &self,
        instance: &Instance,
        program: &Rc<Program>,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<bool> {
        self.recorder().update(instance, program, bindings)
    }

    fn enqueue(&self, stream: &Stream, after: &[&Fence], work: Work<'_, Self>) -> Result<Fence> {
        let fence = self.timers.fence(&self.device)?;
        after.iter().try_for_each(|earlier| stream.wait_for(earlier.end()))?;
        let is_exclusive = match &work {
            Work::Run { program, .. } => program.has_exclusive_tasks,
            Work::Replay { instance, .. } => instance.has_exclusive_tasks(),
            Work::Write { .. } | Work::Read { .. } => false,
        };
        if is_exclusive {
            stream.wait_for(&self.exclusive_end)?;
        }
        // Only a caller's kernel or the hardware can cause a fault. A copy notices that before any result reaches a caller.
        let is_trusted =
            matches!(work, Work::Replay { .. }) && self.launcher.callers_kernels.borrow().is_empty();
        let circumstances = Circumstances { waits: is_exclusive || !after.is_empty(), is_trusted };
        let started = self
            .timers
            .time(&self.device, stream, &fence, circumstances, work, |work| self.start(stream, work));
        match started.and_then(|()| if is_exclusive { stream.record(&self.exclusive_end) } else { Ok(()) }) {
            Ok(()) => Ok(fence),
            Err(error) => stream.synchronize().and(Err(error)),
        }
    }

    fn poll(&self, fence: &Fence) -> Result<Option<Finished>> {
        self.timers.poll(fence)
    }
}

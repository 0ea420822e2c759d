//! The CPU back end. It keeps a GPU's habits (streams that overlap, instances that freeze their
//! bindings), so that a machine without a GPU tests the code above it.

mod gemm;
mod map;
mod memory;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use telegpu_graph::{Reason, Result};
use telegpu_shm::Region;

use crate::plan::{Plan, Step};
use crate::{Backend, Bindings, Charge, Compiled, DeviceInfo, MemoryReport, Platform, Rates, Work};
use memory::{CpuBuffer, Frozen};
use stream::{Fence, Stream};

pub struct Cpu {
    arena: Arc<Region>,
    capacity: u64,
}

pub struct Instance {
    steps: Arc<[Step]>,
    bindings: Mutex<Arc<Frozen>>,
}

impl Cpu {
    /// One of `devices` that share this machine. Together they take half of its memory at most.
    pub fn new(arena: Arc<Region>, devices: u32) -> Self {
        Self { arena, capacity: memory::machine_bytes() / 2 / u64::from(devices) }
    }

    pub fn platform() -> Platform {
        Platform { devices: 1, libraries: vec![("faer".to_owned(), "built in".to_owned())] }
    }
}

impl Backend for Cpu {
    type Buffer = CpuBuffer;
    type Stream = Stream;
    type Program = Arc<[Step]>;
    type Instance = Instance;
    type Fence = Fence;

    fn describe(&self) -> DeviceInfo {
        let threads = rayon::current_num_threads();
        let flops = 20e9 * threads as f64;
        DeviceInfo {
            name: format!("CPU ({threads} threads)"),
            uuid: String::new(),
            architecture: String::new(),
            rates: Rates {
                f64_flops: flops / 2.0,
                f32_flops: flops,
                half_flops: flops,
                memory_bytes: 2e9,
                products: 4e6,
            },
        }
    }

    fn memory(&self) -> Result<MemoryReport> {
        Ok(MemoryReport { total: self.capacity, free: self.capacity, pooled: 0 })
    }

    fn allocate(&self, charge: Charge) -> Result<Option<CpuBuffer>> {
        Ok(CpuBuffer::new(charge))
    }

    fn trim(&self) -> Result<()> {
        Ok(())
    }

    fn stream(&self) -> Result<Stream> {
        Stream::start().map_err(|error| Reason::DeviceFault.error(format!("cannot start a thread: {error}")))
    }

    fn compile(&self, plan: Plan) -> Result<Compiled<Self::Program>> {
        Ok(Compiled { program: plan.steps.into(), workspace_bytes: 0 })
    }

    fn instantiate(&self, steps: &Self::Program, bindings: &Bindings<CpuBuffer>) -> Result<Instance> {
        Ok(Instance { steps: steps.clone(), bindings: Mutex::new(Arc::new(Frozen::new(bindings))) })
    }

    fn update(&self, instance: &Instance, _: &Self::Program, bindings: &Bindings<CpuBuffer>) -> Result<bool> {
        *instance.bindings.lock() = Arc::new(Frozen::new(bindings));
        Ok(true)
    }

    fn enqueue(&self, stream: &Stream, after: &[&Fence], work: Work<'_, Self>) -> Result<Fence> {
        let region = self.arena.clone();
        let outside = |error: std::io::Error| Reason::Internal.error(error.to_string());
        Ok(match work {
            Work::Write { buffer, offset, arena } => {
                let memory = buffer.memory();
                stream.enqueue(after, move || {
                    region
                        .read(arena.start, &mut memory.write::<u8>()[offset as usize..][..arena.len()])
                        .map_err(outside)
                })
            }
            Work::Read { buffer, offset, arena } => {
                let memory = buffer.memory();
                stream.enqueue(after, move || {
                    region
                        .write(arena.start, &memory.read::<u8>()[offset as usize..][..arena.len()])
                        .map_err(outside)
                })
            }
            Work::Run { program, bindings } => {
                let (steps, bindings) = (program.clone(), Frozen::new(bindings));
                stream.enqueue(after, move || run(&steps, &bindings))
            }
            Work::Replay { instance, times } => {
                let (steps, bindings) = (instance.steps.clone(), instance.bindings.lock().clone());
                stream.enqueue(after, move || (0..times).try_for_each(|_| run(&steps, &bindings)))
            }
        })
    }

    fn poll(&self, fence: &Fence) -> Result<Option<Duration>> {
        fence.get().cloned().transpose()
    }
}

fn run(steps: &[Step], bindings: &Frozen) -> Result<()> {
    steps.iter().try_for_each(|step| match step {
        Step::Gemm(step) => gemm::run(step, bindings),
        Step::Map(step) => map::run(step, bindings),
    })
}

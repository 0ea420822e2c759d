//! The CPU back end. It keeps a GPU's habits (streams that overlap, instances that freeze their
//! bindings), so that a machine without a GPU tests the code above it.

mod gemm;
mod loops;
mod memory;
mod scatter;
mod stream;
mod suppression;

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use telegpu_compiler::ir::{Plan, Segment, Step};
use telegpu_compiler::{Backend, BadIndex, Bindings, Charge, Compiled, Compiler, Finished, Work};
use telegpu_graph::device::{DeviceInfo, KernelImage, MemoryReport, Rates};
use telegpu_graph::inspection::RunningNode;
use telegpu_graph::{Error, Reason, Result, refuse};
use telegpu_shm::Region;

pub use memory::machine_bytes;
use memory::{CapturedBindings, CpuBuffer};
use stream::{Fence, Stream};

pub struct Cpu {
    capacity: u64,
    compiler: Arc<Interpreted>,
}

/// The CPU runs a plan as it is, so there is nothing to compile.
pub struct Interpreted;

impl Compiler for Interpreted {
    type Code = Arc<Segment>;

    fn compile(&self, plan: &Plan) -> Result<Vec<Arc<Segment>>> {
        Ok(plan.segments.clone())
    }
}

pub struct Instance(Mutex<(Arc<Segment>, Arc<CapturedBindings>)>);

impl Cpu {
    /// One of `devices` that share this machine. Together they take half of its memory at most.
    pub fn new(devices: u32) -> Self {
        Self { capacity: memory::machine_bytes() / 2 / u64::from(devices), compiler: Arc::new(Interpreted) }
    }
}

impl Backend for Cpu {
    type Compiler = Interpreted;
    type Buffer = CpuBuffer;
    type Pinned = Arc<Region>;
    type Stream = Stream;
    type Program = Arc<Segment>;
    type Instance = Instance;
    type Fence = Fence;

    fn describe(&self) -> DeviceInfo {
        let threads = rayon::current_num_threads();
        let flops = 20e9 * threads as f64;
        DeviceInfo {
            name: format!("CPU ({threads} threads)"),
            uuid: String::new(),
            architecture: String::new(),
            context_bytes: 0,
            peak_bandwidth: None,
            rates: Rates {
                f64_flops: flops / 2.0,
                f32_flops: flops,
                f16_flops: flops,
                bf16_flops: flops,
                i8_flops: 2e9,
                fp8_flops: 2e9,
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

    fn pin(&self, region: Arc<Region>, _: Range<usize>) -> Result<Arc<Region>> {
        Ok(region)
    }

    fn trim(&self) -> Result<()> {
        Ok(())
    }

    fn stream(&self) -> Result<Stream> {
        Stream::start().map_err(|error| Reason::DeviceFault.error(format!("cannot start a thread: {error}")))
    }

    fn load_kernel(&self, _: u64, _: &KernelImage, _: &dyn Fn(u64, &str) -> Result<Charge>) -> Result<()> {
        refuse!(Unsupported, "the CPU back end cannot run a CUDA kernel")
    }

    fn compiler(&self) -> &Arc<Interpreted> {
        &self.compiler
    }

    fn load(&self, segment: Arc<Segment>) -> Result<Compiled<Self::Program>> {
        Ok(Compiled { program: segment, workspace_bytes: 0, host_bytes: 0 })
    }

    fn instantiate(&self, segment: &Arc<Segment>, bindings: &Bindings<CpuBuffer>) -> Result<Instance> {
        Ok(Instance(Mutex::new((
            segment.clone(),
            Arc::new(CapturedBindings::new(&segment.tasks[segment.body()], bindings)),
        ))))
    }

    fn nodes(&self, instance: &Instance) -> Result<Vec<(usize, RunningNode)>> {
        let (segment, _) = &*instance.0.lock();
        let node = |task: usize| RunningNode {
            kind: "host".to_owned(),
            kernel: segment.tasks[task].step.name().to_owned(),
            after: segment.tasks[task].after.iter().map(|earlier| (earlier - segment.setup) as u32).collect(),
            ..RunningNode::default()
        };
        Ok(segment.body().map(|task| (task, node(task))).collect())
    }

    fn update(
        &self,
        instance: &Instance,
        segment: &Arc<Segment>,
        bindings: &Bindings<CpuBuffer>,
    ) -> Result<bool> {
        *instance.0.lock() =
            (segment.clone(), Arc::new(CapturedBindings::new(&segment.tasks[segment.body()], bindings)));
        Ok(true)
    }

    fn enqueue(&self, stream: &Stream, after: &[&Fence], work: Work<'_, Self>) -> Result<Fence> {
        Ok(match work {
            Work::Write { buffer, offset, host, range } => {
                let memory = buffer.memory();
                let region = host.clone();
                stream.enqueue(after, move || {
                    region
                        .read(range.start, &mut memory.write::<u8>()[offset as usize..][..range.len()])
                        .map(|()| None)
                        .map_err(Error::internal)
                })
            }
            Work::Read { buffer, offset, host, range } => {
                let memory = buffer.memory();
                let region = host.clone();
                stream.enqueue(after, move || {
                    region
                        .write(range.start, &memory.read::<u8>()[offset as usize..][..range.len()])
                        .map(|()| None)
                        .map_err(Error::internal)
                })
            }
            Work::Run { program, bindings, tasks } => {
                let segment = program.clone();
                let bindings = CapturedBindings::new(&segment.tasks[tasks.clone()], bindings);
                stream.enqueue(after, move || run(&segment, tasks, &bindings))
            }
            Work::Replay { instance, times, .. } => {
                let (segment, bindings) = instance.0.lock().clone();
                stream.enqueue(after, move || {
                    (0..times).try_fold(None, |bad, _| Ok(bad.or(run(&segment, segment.body(), &bindings)?)))
                })
            }
        })
    }

    fn poll(&self, fence: &Fence) -> Result<Option<Finished>> {
        fence.get().cloned().transpose()
    }
}

fn run(segment: &Segment, tasks: Range<usize>, bindings: &CapturedBindings) -> Result<Option<BadIndex>> {
    let mut bad = None;
    for task in &segment.tasks[tasks] {
        match &task.step {
            Step::Gemm(step) => {
                gemm::run(step, bindings)?;
                if let Some(epilogue) = step.epilogue() {
                    loops::run(&epilogue, bindings)?;
                }
            }
            Step::Loops(all) => {
                for code in all {
                    bad = bad.or(loops::run(code, bindings)?);
                }
            }
            Step::Literal(value, place) => {
                bindings.memory(*place)?.write::<u8>()[..value.bytes().len()].copy_from_slice(value.bytes())
            }
            Step::Scatter(step) => scatter::run(step, bindings)?,
            Step::Suppression(step) => suppression::run(step, bindings)?,
            Step::Attention(_) | Step::Convolution(_) => {
                refuse!(Internal, "the plan was made for another back end")
            }
            Step::Kernel(_) => refuse!(Unsupported, "the CPU back end cannot run a CUDA kernel"),
        }
    }
    Ok(bad)
}

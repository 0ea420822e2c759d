//! A segment's steps, each with the library call or kernel that runs it.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use telegpu_compiler::ir::{KernelStep, LANES, Segment, Step};
use telegpu_compiler::{Bindings, Buffer, Charge, Compiled};
use telegpu_graph::device::KernelImage;
use telegpu_graph::ops::LaunchArgument;
use telegpu_graph::{Error, Reason, Result, refuse};

use crate::code::{Code, CudaCompiler, TaskCode};
use crate::driver::{Device, DeviceBuffer, Geometry, Kernel, Module, Stream, module_bytes};
use crate::kernels::{KernelCache, Kernels, LaunchContext};
use crate::launch::Source;
use crate::libraries::Selection;
use crate::matmul::{Blas, Fault, Target};

const WORKSPACE_ALIGNMENT: u64 = 256;

pub struct Program {
    pub segment: Arc<Segment>,
    pub tasks: Vec<TaskCode>,
    pub kernels: Kernels,
    /// Where each lane's share of the workspace starts.
    workspace_offsets: [u64; LANES],
    /// Whether the program has tasks that must not overlap, which only [`Fault::Overlap`] brings about.
    pub has_exclusive_tasks: bool,
}

impl Program {
    /// Whether the task may overlap no other exclusive one, of this program or of another.
    pub fn is_exclusive(&self, task: usize) -> bool {
        self.has_exclusive_tasks && may_use_tensor_memory(&self.segment.tasks[task].step)
    }

    pub fn workspace(&self, task: usize, bindings: &Bindings<DeviceBuffer>) -> u64 {
        bindings.workspace.address() + self.workspace_offsets[self.segment.tasks[task].lane]
    }
}

/// Launches steps, and owns the libraries and kernels that they run on.
pub struct Launcher {
    pub compiler: Arc<CudaCompiler>,
    blas: Blas,
    own_kernels: KernelCache,
    pub callers_kernels: RefCell<HashMap<u64, Kernel>>,
    /// Kernels share their local memory, so only the largest need counts.
    local_bytes: Cell<u64>,
    charges: RefCell<Vec<Charge>>,
}

impl Launcher {
    pub fn new(device: &Device, selection: &Selection, kernel_cache: Option<&Path>) -> Result<Self> {
        let blas = Blas::new(device, selection)?;
        let target = Target {
            sm: device.card.sm()?,
            multiprocessors: device.card.multiprocessors()?,
            api: blas.api(),
            faults: blas.faults.clone(),
        };
        Ok(Self {
            compiler: Arc::new(CudaCompiler::new(selection, target, kernel_cache)?),
            blas,
            own_kernels: KernelCache::new(),
            callers_kernels: RefCell::default(),
            local_bytes: Cell::new(0),
            charges: RefCell::default(),
        })
    }

    pub fn load_kernel(
        &self,
        device: &Device,
        id: u64,
        image: &KernelImage,
        pay: &dyn Fn(u64, &str) -> Result<Charge>,
    ) -> Result<()> {
        // What does not link does not load either, and loading says better why.
        let size = module_bytes(device, &image.bytes).map_err(blame_kernel);
        let globals = pay(*size.as_ref().unwrap_or(&0), "a kernel with its globals")?;
        let kernel = Module::load(device, &image.bytes)
            .and_then(|module| module.kernel(&image.symbol))
            .map_err(blame_kernel)?;
        size?;
        kernel.allow_all_shared_memory(device)?;
        let local = pay(
            kernel.local_bytes(device)?.saturating_sub(self.local_bytes.get()),
            "a kernel's local memory",
        )?;
        self.local_bytes.set(self.local_bytes.get() + local.bytes());
        self.charges.borrow_mut().extend([globals, local]);
        self.callers_kernels.borrow_mut().insert(id, kernel);
        Ok(())
    }

    pub fn load(
        &self,
        device: &Device,
        Code { segment, mut tasks, images }: Code,
    ) -> Result<Compiled<Rc<Program>>> {
        let mut kernels = Kernels::default();
        self.own_kernels.load(device, images, &mut kernels)?;
        let mut shares = [0; LANES];
        let mut host_bytes = size_of_val(&tasks[..]);
        for (task, code) in segment.tasks.iter().zip(&mut tasks) {
            if let (Step::Gemm(step), TaskCode::Gemm(matmul)) = (&task.step, &mut *code) {
                let added = self.blas.solve(step, matmul, &self.compiler.target)?;
                let sources = Vec::from_iter(added.iter().map(|launch| launch.source.clone()));
                let images = self.compiler.images.of_all(&sources)?;
                self.own_kernels.load(device, sources.into_iter().zip(images).collect(), &mut kernels)?;
            }
            shares[task.lane] =
                code.workspace_bytes().next_multiple_of(WORKSPACE_ALIGNMENT).max(shares[task.lane]);
            host_bytes += code.launches_mut().iter().map(|launch| launch.host_bytes()).sum::<usize>();
        }
        host_bytes += kernels.sources().map(Source::host_bytes).sum::<usize>();
        let workspace_offsets = std::array::from_fn(|lane| shares[..lane].iter().sum());
        let has_exclusive_tasks = self.blas.faults.has(Fault::Overlap)
            && segment.tasks.iter().any(|task| may_use_tensor_memory(&task.step));
        Ok(Compiled {
            program: Rc::new(Program { segment, tasks, kernels, workspace_offsets, has_exclusive_tasks }),
            workspace_bytes: shares.iter().sum(),
            host_bytes: host_bytes as u64,
        })
    }

    pub fn launch(
        &self,
        stream: &Stream,
        program: &Program,
        task: usize,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<()> {
        let workspace = program.workspace(task, bindings);
        let context = LaunchContext { stream, kernels: &program.kernels, bindings, workspace };
        match (&program.segment.tasks[task].step, &program.tasks[task]) {
            (_, TaskCode::Kernels(kernels)) => context.launch(&kernels.launches),
            (Step::Gemm(step), TaskCode::Gemm(matmul)) => self.blas.launch(context, step, matmul),
            (Step::Literal(value, place), _) => bindings.buffer(*place).write(stream, value.bytes()),
            (Step::Kernel(step), _) => self.launch_callers_kernel(stream, step, bindings),
            (step, _) => refuse!(Internal, "a step of the kind {} was not compiled", step.name()),
        }
    }

    fn launch_callers_kernel(
        &self,
        stream: &Stream,
        step: &KernelStep,
        bindings: &Bindings<DeviceBuffer>,
    ) -> Result<()> {
        let kernels = self.callers_kernels.borrow();
        let launch = &step.launch;
        let Some(kernel) = launch.id.and_then(|id| kernels.get(&id)) else {
            refuse!(Internal, "a kernel was not loaded")
        };
        let arguments = Vec::from_iter(launch.arguments.iter().map(|argument| match *argument {
            LaunchArgument::Operand(position) => bindings.buffer(step.operands[position]).address(),
            LaunchArgument::Result => bindings.buffer(step.output).address(),
            LaunchArgument::Bits(bits) => bits,
        }));
        let geometry = Geometry { grid: launch.grid, block: launch.block, shared_bytes: launch.shared_bytes };
        // SAFETY: the arguments were checked against the kernel's parameters, which have up to 8 bytes.
        unsafe { kernel.launch(stream, geometry, &arguments) }.map_err(|error| {
            let sizes =
                format!("the block {:?} with {} bytes of shared memory", launch.block, launch.shared_bytes);
            blame_kernel(error.within(format_args!("{} on {sizes}", crate::compiler::demangle(&kernel.name))))
        })
    }
}

/// A library's or a caller's kernel may use tensor memory. None of ours does.
fn may_use_tensor_memory(step: &Step) -> bool {
    matches!(step, Step::Gemm(_) | Step::Kernel(_))
}

fn blame_kernel(error: Error) -> Error {
    if error.reason() == Reason::DeviceFault { Reason::InvalidKernel.error(error.message()) } else { error }
}

//! A segment's steps, each with the library call or kernel that runs it.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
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
use crate::jit::DiskCache;
use crate::kernels::{KernelCache, Kernels, LaunchContext};
use crate::launch::Source;
use crate::libraries::Selection;
use crate::matmul::{Blas, Fault};
use crate::tuning::Bench;

const WORKSPACE_ALIGNMENT: u64 = 256;

#[derive(Clone)]
pub struct Program {
    pub segment: Arc<Segment>,
    pub tasks: Vec<TaskCode>,
    pub kernels: Kernels,
    pub notes: BTreeSet<&'static str>,
    /// Where each lane's share of the workspace starts.
    workspace_offsets: [u64; LANES],
    /// Whether the program has tasks that must not overlap, which only [`Fault::Overlap`] brings about.
    pub has_exclusive_tasks: bool,
}

impl Program {
    /// Whether the task may overlap no other exclusive one, of this program or of another.
    pub fn is_exclusive(&self, task: usize) -> bool {
        self.has_exclusive_tasks && self.may_use_tensor_memory(task)
    }

    /// A library's or a caller's kernel may use tensor memory. None of ours does.
    fn may_use_tensor_memory(&self, task: usize) -> bool {
        self.tasks[task].calls_a_library() || matches!(self.segment.tasks[task].step, Step::Kernel(_))
    }

    pub fn workspace(&self, task: usize, bindings: &Bindings<DeviceBuffer>) -> u64 {
        bindings.workspace.address() + self.workspace_offsets[self.segment.tasks[task].lane]
    }
}

#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    /// The folder in which compiled kernels and the results of tuning are kept.
    pub kernel_cache: Option<&'a Path>,
    /// Whether GEMMs and convolutions may use other algorithms than the library's first choice.
    pub autotunes: bool,
}

/// Launches steps, and owns the libraries and kernels that they run on.
pub struct Launcher {
    pub compiler: Arc<CudaCompiler>,
    pub blas: Arc<Blas>,
    own_kernels: KernelCache,
    pub callers_kernels: RefCell<HashMap<u64, Kernel>>,
    /// Kernels share their local memory, so only the largest need counts.
    local_bytes: Cell<u64>,
    charges: RefCell<Vec<Charge>>,
}

impl Launcher {
    pub fn new(device: &Device, selection: &Selection, options: Options) -> Result<Self> {
        let on_disk = options.kernel_cache.and_then(DiskCache::open).map(Arc::new);
        let mut blas = Blas::new(device, selection)?;
        if options.autotunes {
            blas.enable_tuning(device, on_disk.clone())?;
        }
        let blas = Arc::new(blas);
        Ok(Self {
            compiler: Arc::new(CudaCompiler::new(selection, device, &blas, on_disk, options.autotunes)?),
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
        Code { segment, tasks, images, notes }: Code,
    ) -> Result<Compiled<Rc<Program>>> {
        let mut kernels = Kernels::default();
        self.own_kernels.load(device, images, &mut kernels)?;
        let workspace_offsets = [0; LANES];
        Ok(self.lay_out(Program {
            segment,
            tasks,
            kernels,
            notes,
            workspace_offsets,
            has_exclusive_tasks: false,
        }))
    }

    pub fn has_untried_algorithms(&self, code: &TaskCode) -> bool {
        match code {
            TaskCode::Gemm(matmul) => self.blas.has_untried_algorithms(matmul),
            TaskCode::Convolution(code) => {
                self.compiler.convolutions().is_ok_and(|all| all.has_untried_algorithms(code))
            }
            _ => false,
        }
    }

    pub fn try_an_algorithm(&self, step: &Step, code: &TaskCode, bench: &Bench) -> Result<()> {
        match (step, code) {
            (Step::Gemm(step), TaskCode::Gemm(matmul)) => self.blas.try_an_algorithm(step, matmul, bench),
            (_, TaskCode::Convolution(code)) => self.compiler.convolutions()?.try_an_algorithm(code, bench),
            _ => Ok(()),
        }
    }

    /// Returns the program with the algorithms that tuning has found since it was loaded, if there are any.
    pub fn retune(&self, program: &Program) -> Option<Compiled<Rc<Program>>> {
        program.segment.body().find_map(|task| self.retuned(&program.tasks[task]))?;
        let mut program = program.clone();
        for code in &mut program.tasks {
            if let Some(retuned) = self.retuned(code) {
                *code = retuned;
            }
        }
        Some(self.lay_out(program))
    }

    fn retuned(&self, code: &TaskCode) -> Option<TaskCode> {
        match code {
            TaskCode::Gemm(matmul) => Some(TaskCode::Gemm(Box::new(self.blas.retuned(matmul)?))),
            TaskCode::Convolution(code) => {
                Some(TaskCode::Convolution(Box::new(self.compiler.convolutions().ok()?.retuned(code)?)))
            }
            _ => None,
        }
    }

    /// Works out what follows from a program's tasks.
    fn lay_out(&self, mut program: Program) -> Compiled<Rc<Program>> {
        let mut shares = [0; LANES];
        let mut host_bytes = size_of_val(&program.tasks[..]);
        for (task, code) in program.segment.tasks.iter().zip(&mut program.tasks) {
            shares[task.lane] =
                code.workspace_bytes().next_multiple_of(WORKSPACE_ALIGNMENT).max(shares[task.lane]);
            host_bytes += code.launches_mut().iter().map(|launch| launch.host_bytes()).sum::<usize>();
        }
        host_bytes += program.kernels.sources().map(Source::host_bytes).sum::<usize>();
        program.workspace_offsets = std::array::from_fn(|lane| shares[..lane].iter().sum());
        program.has_exclusive_tasks = self.blas.faults.has(Fault::Overlap)
            && (0..program.tasks.len()).any(|task| program.may_use_tensor_memory(task));
        Compiled {
            program: Rc::new(program),
            workspace_bytes: shares.iter().sum(),
            host_bytes: host_bytes as u64,
        }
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
            (Step::Attention(step), TaskCode::CudnnAttention(attention)) => attention.launch(context, step),
            (Step::Convolution(step), TaskCode::Convolution(code)) => code.launch(context, step),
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

fn blame_kernel(error: Error) -> Error {
    if error.reason() == Reason::DeviceFault { Reason::InvalidKernel.error(error.message()) } else { error }
}

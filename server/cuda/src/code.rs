//! Chooses the kernels of a plan's steps, and compiles those that are ours. It runs nothing on the device.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use telegpu_compiler::Compiler;
use telegpu_compiler::ir::{AttentionStep, Plan, Segment, Step};
use telegpu_graph::ops::{AttentionShape, Convolution};
use telegpu_graph::{DType, Reason, Result, refuse};

use crate::codegen::generate;
use crate::compiler::Nvrtc;
use crate::dnn::{self, Attention, ConvolutionCode, Convolutions, Cudnn};
use crate::driver::{Context, Device};
use crate::jit::{DiskCache, Image, Images};
use crate::kernels::{attention, scatter, suppression};
use crate::launch::{Digest, Launch, Launches, Source};
use crate::libraries::Selection;
use crate::matmul::{Api, Blas, Faults, Matmul};
use crate::target::Target;

/// A kernel takes about 50 ms to compile, so this bounds what one plan costs.
const MOST_KERNELS: usize = 2048;
/// cuDNN takes up to a second to compile for a shape, so this bounds what it adds.
const MOST_CUDNN_SHAPES: usize = 16;

pub struct CudaCompiler {
    pub(crate) target: Target,
    pub(crate) images: Images,
    /// This is `None` if the card is not present.
    blas: Option<(Context, Arc<Blas>)>,
    cudnn: Option<Cudnn>,
}

pub struct Code {
    pub(crate) segment: Arc<Segment>,
    pub(crate) tasks: Vec<TaskCode>,
    pub(crate) images: Vec<(Arc<Source>, Image)>,
    /// Says where a step takes a slower way than it could.
    pub(crate) notes: BTreeSet<&'static str>,
}

#[derive(Clone)]
pub enum TaskCode {
    Kernels(Launches),
    Gemm(Box<Matmul>),
    CudnnAttention(Arc<Attention>),
    Convolution(Box<ConvolutionCode>),
    /// The step says all that there is to say, as for a literal or a caller's kernel.
    Step,
}

impl CudaCompiler {
    pub(crate) fn new(
        selection: &Selection,
        device: &Device,
        blas: &Arc<Blas>,
        on_disk: Option<Arc<DiskCache>>,
        autotunes: bool,
    ) -> Result<Self> {
        let sm = device.card.sm()?;
        let nvrtc = Nvrtc::load(selection, sm)?;
        let target = Target {
            sm,
            multiprocessors: device.card.multiprocessors()?,
            has_hopper_products: nvrtc.has_hopper_products(),
            api: blas.api(),
            faults: blas.faults.clone(),
        };
        let cudnn = selection.cudnn.clone().map(|path| Cudnn::new(path, device, on_disk.clone(), autotunes));
        let blas = Some((device.context, blas.clone()));
        Ok(Self { target, blas, cudnn: cudnn.transpose()?, images: Images::new(nvrtc, on_disk) })
    }

    /// Lists the compute capabilities that the selected NVRTC compiles for, in rising order.
    pub fn targets(selection: &Selection) -> Result<Vec<i32>> {
        Nvrtc::load(selection, i32::MAX).map(|_| crate::compiler::describe().targets)
    }

    /// Makes a compiler for a card that need not be present, to check that generated kernels compile for it.
    pub fn for_card(selection: &Selection, sm: i32, multiprocessors: u64) -> Result<Self> {
        let nvrtc = Nvrtc::load(selection, sm)?;
        let has_hopper_products = nvrtc.has_hopper_products();
        let target =
            Target { sm, multiprocessors, has_hopper_products, api: Api::Cublas, faults: Faults::default() };
        Ok(Self { target, images: Images::new(nvrtc, None), blas: None, cudnn: None })
    }

    fn task(&self, step: &Step, choices: &mut Choices) -> Result<TaskCode> {
        Ok(match step {
            Step::Loops(loops) => TaskCode::Kernels(generate(loops, self.target.multiprocessors)),
            Step::Attention(step) => match self.cudnn_plan(step, choices) {
                Some(plan) => TaskCode::CudnnAttention(plan),
                None => TaskCode::Kernels(attention::launches(step, &self.target)),
            },
            Step::Gemm(step) => {
                let mut matmul = Matmul::outline(step, &self.target)?;
                if let Some((_, blas)) = &self.blas {
                    blas.solve(step, &mut matmul, &self.target)?;
                }
                TaskCode::Gemm(Box::new(matmul))
            }
            Step::Convolution(step) => {
                TaskCode::Convolution(Box::new(self.convolutions()?.prepare(step, &self.target)?))
            }
            Step::Scatter(step) => TaskCode::Kernels(scatter::launches(step, &self.target)),
            Step::Suppression(step) => TaskCode::Kernels(suppression::launches(step, &self.target)),
            Step::Literal(..) | Step::Kernel(_) => TaskCode::Step,
        })
    }

    /// The device's context must be current.
    pub(crate) fn convolutions(&self) -> Result<&Convolutions> {
        self.cudnn
            .as_ref()
            .ok_or_else(|| Reason::Unsupported.error("the server does not use cuDNN"))?
            .convolutions()
    }

    fn enter_context(&self) -> Result<()> {
        self.blas.iter().try_for_each(|(context, _)| context.enter())
    }

    fn note_on_convolutions(&self) -> &'static str {
        match self.cudnn {
            None => {
                "A convolution would be quicker on cuDNN, which the server does not use; `telegpu doctor` says why."
            }
            Some(_) => "A convolution runs without cuDNN, which has no exact kernel for its shape.",
        }
    }

    /// Leaves a note if cuDNN would be quicker, and cannot be had.
    fn cudnn_plan(&self, step: &AttentionStep, choices: &mut Choices) -> Option<Arc<Attention>> {
        let problem = dnn::Problem::of(step, &self.target)?;
        if choices.cudnn_problems.len() < MOST_CUDNN_SHAPES {
            choices.cudnn_problems.insert(problem.clone());
        }
        let plan = match &self.cudnn {
            None => Err("An attention would be quicker on cuDNN, which the server does not use; `telegpu doctor` says why."),
            Some(_) if !choices.cudnn_problems.contains(&problem) => {
                Err("An attention would be quicker on cuDNN, but the graph has too many different shapes of it.")
            }
            Some(cudnn) => cudnn
                .attention(&problem)
                .map_err(|_| "An attention would be quicker on cuDNN, which has refused it; the server's log says why."),
        };
        plan.inspect_err(|note| _ = choices.notes.insert(note)).ok()
    }
}

/// What compiling a plan's tasks has decided so far.
#[derive(Default)]
struct Choices {
    cudnn_problems: HashSet<dnn::Problem>,
    /// These are only those of the segment at hand.
    notes: BTreeSet<&'static str>,
}

impl Compiler for CudaCompiler {
    type Code = Code;

    fn has_attention(&self, shape: &AttentionShape, dtype: DType) -> bool {
        attention::supports(shape, dtype, self.target.sm)
    }

    fn has_convolution(&self, shape: &Convolution) -> bool {
        self.enter_context()
            .and_then(|()| self.convolutions())
            .is_ok_and(|convolutions| convolutions.supports(shape))
    }

    /// The kernels of all segments are compiled together, so that they spread over the cores.
    fn compile(&self, plan: &Plan) -> Result<Vec<Code>> {
        self.enter_context()?;
        let mut sources = Sources::new();
        let mut choices = Choices::default();
        choices.notes.extend(plan.lacks_a_library.then(|| self.note_on_convolutions()));
        let mut codes = Vec::with_capacity(plan.segments.len());
        for segment in &plan.segments {
            let tasks = segment
                .tasks
                .iter()
                .map(|task| share_sources(self.task(&task.step, &mut choices)?, &mut sources));
            codes.push(Code {
                segment: segment.clone(),
                tasks: tasks.collect::<Result<_>>()?,
                images: Vec::new(),
                notes: std::mem::take(&mut choices.notes),
            });
        }
        let sources = Vec::from_iter(sources.into_values());
        let images = self.images.of_all(&sources)?;
        let images = HashMap::<_, _>::from_iter(sources.iter().map(|source| source.digest).zip(images));
        for Code { tasks, images: own, .. } in &mut codes {
            let mut seen = HashSet::new();
            let launches = tasks.iter_mut().flat_map(TaskCode::launches_mut);
            let firsts = launches.filter(|launch| seen.insert(launch.source.digest));
            own.extend(firsts.map(|launch| (launch.source.clone(), images[&launch.source.digest].clone())));
        }
        Ok(codes)
    }
}

type Sources = HashMap<Digest, Arc<Source>>;

/// Makes the launches of one kernel share its text.
fn share_sources(mut code: TaskCode, sources: &mut Sources) -> Result<TaskCode> {
    for launch in code.launches_mut() {
        launch.source = sources.entry(launch.source.digest).or_insert_with(|| launch.source.clone()).clone();
    }
    if sources.len() > MOST_KERNELS {
        refuse!(
            LimitExceeded,
            "the graph needs more than {MOST_KERNELS} different kernels; split it into several"
        );
    }
    Ok(code)
}

impl TaskCode {
    pub fn launches_mut(&mut self) -> Vec<&mut Launch> {
        match self {
            TaskCode::Kernels(kernels) => kernels.launches.iter_mut().collect(),
            TaskCode::Gemm(matmul) => matmul.launches_mut().collect(),
            TaskCode::Convolution(code) => code.epilogue.iter_mut().collect(),
            TaskCode::CudnnAttention(_) | TaskCode::Step => Vec::new(),
        }
    }

    pub fn is_one_node(&self) -> bool {
        match self {
            TaskCode::Kernels(kernels) => kernels.launches.len() == 1,
            TaskCode::Gemm(_) | TaskCode::CudnnAttention(_) | TaskCode::Convolution(_) => false,
            TaskCode::Step => true,
        }
    }

    pub fn calls_a_library(&self) -> bool {
        matches!(self, TaskCode::Gemm(_) | TaskCode::CudnnAttention(_) | TaskCode::Convolution(_))
    }

    /// Whether both make the same calls of a library, or neither makes any.
    pub fn has_library_calls_of(&self, other: &Self) -> bool {
        match (self, other) {
            (TaskCode::Gemm(own), TaskCode::Gemm(other)) => own == other,
            (TaskCode::CudnnAttention(own), TaskCode::CudnnAttention(other)) => own.problem == other.problem,
            (TaskCode::Convolution(own), TaskCode::Convolution(other)) => Arc::ptr_eq(&own.plan, &other.plan),
            _ => !self.calls_a_library() && !other.calls_a_library(),
        }
    }

    pub fn workspace_bytes(&self) -> u64 {
        match self {
            TaskCode::Kernels(kernels) => kernels.workspace_bytes,
            TaskCode::Gemm(matmul) => matmul.workspace_bytes(),
            TaskCode::CudnnAttention(attention) => attention.plan.workspace_bytes,
            TaskCode::Convolution(code) => code.plan.workspace_bytes,
            TaskCode::Step => 0,
        }
    }
}

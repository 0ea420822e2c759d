//! Chooses the kernels of a plan's steps, and compiles those that are ours. It needs no device.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use telegpu_compiler::Compiler;
use telegpu_compiler::ir::{Plan, Segment, Step};
use telegpu_graph::ops::AttentionShape;
use telegpu_graph::{DType, Result, refuse};

use crate::codegen::generate;
use crate::compiler::Nvrtc;
use crate::jit::{Image, Images};
use crate::kernels::attention;
use crate::launch::{Digest, Launch, Launches, Source};
use crate::libraries::Selection;
use crate::matmul::{Api, Faults, Matmul, Target};

/// A kernel takes about 50 ms to compile, so this bounds what one plan costs.
const MOST_KERNELS: usize = 2048;

pub struct CudaCompiler {
    pub(crate) target: Target,
    pub(crate) images: Images,
}

pub struct Code {
    pub(crate) segment: Arc<Segment>,
    pub(crate) tasks: Vec<TaskCode>,
    pub(crate) images: Vec<(Arc<Source>, Image)>,
}

pub enum TaskCode {
    Kernels(Launches),
    Gemm(Box<Matmul>),
    /// The step says all that there is to say, as for a literal or a caller's kernel.
    Step,
}

impl CudaCompiler {
    pub(crate) fn new(selection: &Selection, target: Target, kernel_cache: Option<&Path>) -> Result<Self> {
        Ok(Self { images: Images::new(Nvrtc::load(selection, target.sm)?, kernel_cache), target })
    }

    /// Lists the compute capabilities that the selected NVRTC compiles for, in rising order.
    pub fn targets(selection: &Selection) -> Result<Vec<i32>> {
        Nvrtc::load(selection, i32::MAX).map(|_| crate::compiler::describe().targets)
    }

    /// Makes a compiler for a card that need not be present, to check that generated kernels compile for it.
    pub fn for_card(selection: &Selection, sm: i32, multiprocessors: u64) -> Result<Self> {
        Self::new(
            selection,
            Target { sm, multiprocessors, api: Api::Cublas, faults: Faults::default() },
            None,
        )
    }

    fn task(&self, step: &Step) -> Result<TaskCode> {
        Ok(match step {
            Step::Loops(loops) => TaskCode::Kernels(generate(loops, self.target.multiprocessors)),
            Step::Attention(step) => {
                TaskCode::Kernels(attention::launches(step, self.target.multiprocessors))
            }
            Step::Gemm(step) => TaskCode::Gemm(Box::new(Matmul::outline(step, &self.target)?)),
            Step::Literal(..) | Step::Kernel(_) => TaskCode::Step,
        })
    }
}

impl Compiler for CudaCompiler {
    type Code = Code;

    fn has_attention(&self, shape: &AttentionShape, dtype: DType) -> bool {
        attention::supports(shape, dtype, self.target.sm)
    }

    /// The kernels of all segments are compiled together, so that they spread over the cores.
    fn compile(&self, plan: &Plan) -> Result<Vec<Code>> {
        let mut sources = Sources::new();
        let mut codes = Vec::with_capacity(plan.segments.len());
        for segment in &plan.segments {
            let tasks = segment.tasks.iter().map(|task| share_sources(self.task(&task.step)?, &mut sources));
            codes.push(Code {
                segment: segment.clone(),
                tasks: tasks.collect::<Result<_>>()?,
                images: Vec::new(),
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
            TaskCode::Step => Vec::new(),
        }
    }

    pub fn is_one_node(&self) -> bool {
        match self {
            TaskCode::Kernels(kernels) => kernels.launches.len() == 1,
            TaskCode::Gemm(_) => false,
            TaskCode::Step => true,
        }
    }

    /// Whether both make the same calls of a library, or neither makes any.
    pub fn has_library_calls_of(&self, other: &Self) -> bool {
        match (self, other) {
            (TaskCode::Gemm(own), TaskCode::Gemm(other)) => own == other,
            (TaskCode::Gemm(_), _) | (_, TaskCode::Gemm(_)) => false,
            _ => true,
        }
    }

    pub fn workspace_bytes(&self) -> u64 {
        match self {
            TaskCode::Kernels(kernels) => kernels.workspace_bytes,
            TaskCode::Gemm(matmul) => matmul.workspace_bytes(),
            TaskCode::Step => 0,
        }
    }
}

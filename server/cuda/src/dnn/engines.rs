//! Describes a convolution to cuDNN, and lists the engines that compute it as exactly as a GEMM would.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendBehaviorNote_t::CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::CUDNN_BACKEND_ENGINE_DESCRIPTOR;
use cudarc::cudnn::sys::cudnnBackendHeurMode_t::{CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK};
use cudarc::cudnn::sys::cudnnBackendNumericalNote_t::{self, *};
use cudarc::cudnn::sys::cudnnDataType_t::CUDNN_DATA_FLOAT;
use cudarc::cudnn::sys::cudnnPointwiseMode_t::{CUDNN_POINTWISE_ADD, CUDNN_POINTWISE_RELU_FWD};
use telegpu_graph::ops::{Convolution, Slide};
use telegpu_graph::{DType, Reason, Result, dense_strides};

use super::descriptor::{BehaviorNote, Descriptor, NumericalNote};
use super::operations::{Operations, Tensor, float_type};
use super::plan::{ExecutionPlan, Planner, configurations};
use crate::tuning::Algorithms;

/// The ids by which a launch binds the tensors.
pub const INPUT: i64 = 1;
pub const WEIGHTS: i64 = 2;
pub const RESIDUAL: i64 = 3;
pub const BIAS: i64 = 4;
pub const OUTPUT: i64 = 5;

/// An engine with one of these notes rounds more often than a GEMM, gives other bits in each run, or spreads a NaN.
const INEXACT: [cudnnBackendNumericalNote_t; 5] = [
    CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC,
    CUDNN_NUMERICAL_NOTE_FFT,
    CUDNN_NUMERICAL_NOTE_WINOGRAD,
];
const MOST_NOTES: usize = 32;
/// A caller pays for the workspace, so an engine gets this much beyond twice the tensors' own size.
const SPARE_WORKSPACE_BYTES: f64 = (32 << 20) as f64;

/// All that cuDNN's plan for a convolution depends on.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub shape: Convolution,
    pub has_residual: bool,
    pub has_bias: bool,
    pub has_relu: bool,
}

impl Problem {
    pub fn plain(shape: &Convolution) -> Self {
        Self { shape: shape.clone(), has_residual: false, has_bias: false, has_relu: false }
    }

    /// cuDNN takes two spatial axes or three.
    fn slides(&self) -> Vec<Slide> {
        let extra = (self.shape.slides.len() == 1).then(|| Slide::pointwise(1));
        extra.into_iter().chain(self.shape.slides.iter().copied()).collect()
    }

    /// Lists the ids of the tensors that a launch binds.
    pub fn ids(&self) -> impl Iterator<Item = i64> {
        [INPUT, WEIGHTS, OUTPUT]
            .into_iter()
            .chain(self.has_residual.then_some(RESIDUAL))
            .chain(self.has_bias.then_some(BIAS))
    }

    /// Returns a tensor's extents as they lie in memory, with the channels last.
    pub fn extents(&self, id: i64) -> Vec<u64> {
        let [input, weights, output] = Convolution { slides: self.slides(), ..self.shape.clone() }.extents();
        match id {
            INPUT => input,
            WEIGHTS => weights,
            BIAS => [vec![1; output.len() - 1], vec![self.shape.filters]].concat(),
            _ => output,
        }
    }

    fn tensor(&self, id: i64) -> Result<Tensor> {
        let mut extents = self.extents(id);
        let mut strides = dense_strides(&extents);
        // cuDNN lists the channels second, wherever they lie.
        extents[1..].rotate_right(1);
        strides[1..].rotate_right(1);
        Tensor::stored(id, float_type(self.shape.dtype), &extents, &strides)
    }

    /// cuDNN has compiled kernels for the epilogue only in this order.
    fn operations(&self) -> Result<Operations> {
        let mut epilogue = Vec::new();
        for id in self.ids().filter(|id| [RESIDUAL, BIAS].contains(id)) {
            epilogue.push((CUDNN_POINTWISE_ADD, Some(self.tensor(id)?)));
        }
        epilogue.extend(self.has_relu.then_some((CUDNN_POINTWISE_RELU_FWD, None)));
        let result = |graph: &Operations, done: usize| {
            let output = self.tensor(OUTPUT)?;
            if done == epilogue.len() { Ok(output) } else { graph.result_like(CUDNN_DATA_FLOAT, &output) }
        };
        let mut graph = Operations::default();
        let mut value = graph.convolve(
            self.shape.direction,
            &self.tensor(INPUT)?,
            &self.tensor(WEIGHTS)?,
            &self.slides(),
            result(&graph, 0)?,
        )?;
        for (number, (function, addend)) in epilogue.iter().enumerate() {
            let operands = Vec::from_iter([&value].into_iter().chain(addend));
            value = graph.apply_into(result(&graph, number + 1)?, *function, &operands)?;
        }
        Ok(graph)
    }

    /// An engine that compiles its kernel takes up to a second for each shape, and was no quicker.
    fn allows(&self, configuration: &Descriptor) -> Result<bool> {
        let engines = configuration
            .get_up_to(1, CUDNN_ATTR_ENGINECFG_ENGINE, || Descriptor::new(CUDNN_BACKEND_ENGINE_DESCRIPTOR))?;
        let Some(engine) = engines.first() else { return Ok(false) };
        let numerics = engine
            .get_up_to(MOST_NOTES, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, || Ok(NumericalNote::default()))?;
        let behavior =
            engine.get_up_to(MOST_NOTES, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, || Ok(BehaviorNote::default()))?;
        let has = |note| numerics.iter().any(|own| own.0 == note as u32);
        let rounds_to_tf32 = self.shape.dtype == DType::F32 && has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
        let compiles = behavior.iter().any(|own| own.0 == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION as u32);
        Ok(!compiles && !INEXACT.into_iter().any(has) && (self.shape.tf32 || !rounds_to_tf32))
    }
}

impl Planner {
    /// Lists the configurations that the problem allows, from the best on.
    fn allowed(&self, problem: &Problem) -> Result<Vec<Descriptor>> {
        let graph = problem.operations()?.graph(&self.handle.lock())?;
        // An engine of last resort is slower than a plain convolution with a loop after it.
        let is_plain = *problem == Problem::plain(&problem.shape);
        let mut allowed = Vec::new();
        for mode in [CUDNN_HEUR_MODE_A].into_iter().chain(is_plain.then_some(CUDNN_HEUR_MODE_FALLBACK)) {
            if allowed.is_empty() {
                allowed = configurations(&graph, mode)?;
                allowed.retain(|configuration| problem.allows(configuration).unwrap_or(false));
            }
        }
        Ok(allowed)
    }

    fn build_modest(&self, problem: &Problem, configuration: &Descriptor) -> Option<ExecutionPlan> {
        let most_bytes = 2.0 * problem.shape.cost().bytes_moved + SPARE_WORKSPACE_BYTES;
        self.build(configuration).ok().filter(|plan| plan.workspace_bytes as f64 <= most_bytes)
    }
}

impl Algorithms for Planner {
    type Problem = Problem;
    type Solution = ExecutionPlan;

    fn first(&self, problem: &Problem) -> Result<ExecutionPlan> {
        let plan =
            self.allowed(problem)?.iter().find_map(|configuration| self.build_modest(problem, configuration));
        plan.ok_or_else(|| Reason::Unsupported.error("cuDNN has no exact kernel for a convolution"))
    }

    fn later(&self, problem: &Problem, rank: usize) -> Option<ExecutionPlan> {
        self.build_modest(problem, self.allowed(problem).ok()?.get(rank)?)
    }
}

//! Prepares, tunes and launches a plan's convolutions.

use std::collections::BTreeMap;
use std::sync::Arc;

use telegpu_compiler::Buffer;
use telegpu_compiler::ir::ConvolutionStep;
use telegpu_graph::Result;
use telegpu_graph::ops::Convolution;

use super::engines::{BIAS, INPUT, OUTPUT, Problem, RESIDUAL, WEIGHTS};
use super::operations::ALIGNMENT;
use super::plan::{ExecutionPlan, Planner};
use crate::codegen::generate;
use crate::kernels::LaunchContext;
use crate::launch::Launch;
use crate::target::Target;
use crate::tuning::{Bench, Choices, Records};

pub struct Convolutions(Choices<Planner>);

#[derive(Clone)]
pub struct ConvolutionCode {
    problem: Problem,
    pub plan: Arc<ExecutionPlan>,
    /// This loop follows the call, if cuDNN has no kernel that includes the epilogue.
    pub epilogue: Vec<Launch>,
}

impl Convolutions {
    pub(super) fn new(planner: Planner, records: Option<Records>) -> Self {
        let mut choices = Choices::new(planner);
        choices.records = records;
        Self(choices)
    }

    pub fn supports(&self, shape: &Convolution) -> bool {
        shape.slides.iter().all(|slide| slide.before >= 0 && slide.after >= 0)
            && self.0.best(&Problem::plain(shape)).is_ok()
    }

    pub fn prepare(&self, step: &ConvolutionStep, target: &Target) -> Result<ConvolutionCode> {
        let whole = Problem {
            shape: step.shape.clone(),
            has_residual: step.residual.is_some(),
            has_bias: step.bias.is_some(),
            has_relu: step.activation.is_some(),
        };
        if let Ok(plan) = self.0.best(&whole) {
            return Ok(ConvolutionCode { problem: whole, plan, epilogue: Vec::new() });
        }
        let problem = Problem::plain(&step.shape);
        let epilogue = generate(&[step.epilogue()], target.multiprocessors).launches;
        Ok(ConvolutionCode { plan: self.0.best(&problem)?, problem, epilogue })
    }

    pub fn has_untried_algorithms(&self, code: &ConvolutionCode) -> bool {
        self.0.has_untried(&code.problem)
    }

    pub fn try_an_algorithm(
        &self,
        ConvolutionCode { problem, .. }: &ConvolutionCode,
        bench: &Bench,
    ) -> Result<()> {
        let bytes_of = |id| {
            let elements: u64 = problem.extents(id).iter().product();
            (elements * problem.shape.dtype.size() as u64).next_multiple_of(ALIGNMENT as u64)
        };
        let copies = |id| if id == WEIGHTS { bench.calls() } else { 1 };
        self.0.try_next(problem, |candidate, best| {
            let buffers = problem.ids().map(|id| Ok((id, (bench.allocate)(copies(id) * bytes_of(id))?)));
            let buffers = buffers.collect::<Result<BTreeMap<_, _>>>()?;
            let workspace = (bench.allocate)(candidate.workspace_bytes.max(best.workspace_bytes))?;
            bench.is_quicker([candidate, best], &Vec::from_iter(buffers.values()), |plan, number| {
                let tensors = buffers
                    .iter()
                    .map(|(&id, buffer)| (id, buffer.address() + number % copies(id) * bytes_of(id)));
                // SAFETY: each buffer has the size that the problem gives for its id.
                unsafe { plan.launch(bench.stream, tensors, workspace.address()) }
            })
        })
    }

    /// Returns the convolution with the best algorithm that is known, unless it has that already.
    pub fn retuned(&self, code: &ConvolutionCode) -> Option<ConvolutionCode> {
        let plan = self.0.best(&code.problem).ok().filter(|best| !Arc::ptr_eq(best, &code.plan))?;
        Some(ConvolutionCode { plan, ..code.clone() })
    }
}

impl ConvolutionCode {
    pub fn launch(&self, context: LaunchContext, step: &ConvolutionStep) -> Result<()> {
        let places = [
            (INPUT, Some(step.input)),
            (WEIGHTS, Some(step.weights)),
            (RESIDUAL, step.residual.filter(|_| self.problem.has_residual)),
            (BIAS, step.bias.filter(|_| self.problem.has_bias)),
            (OUTPUT, Some(step.output)),
        ];
        let tensors = places
            .into_iter()
            .filter_map(|(id, place)| Some((id, context.bindings.buffer(place?).address())));
        // SAFETY: the problem was made from this step, whose tensors are dense.
        unsafe { self.plan.launch(context.stream, tensors, context.workspace) }?;
        context.launch(&self.epilogue)
    }
}

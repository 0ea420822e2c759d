//! Lets cuBLASLt's algorithms be tuned.

use telegpu_compiler::Buffer;
use telegpu_compiler::ir::GemmStep;
use telegpu_graph::Result;

use super::call::Call;
use super::lt::{Epilogue, Lt, Solution};
use super::tiling::{ALIGNMENT, Matrix, Problem};
use super::types::scalar_words;
use crate::tuning::{Algorithms, Bench};

impl Algorithms for Lt {
    type Problem = (Problem, Epilogue);
    type Solution = Solution;

    fn first(&self, &(problem, epilogue): &Self::Problem) -> Result<Solution> {
        self.solve(problem, epilogue)
    }

    fn later(&self, &(problem, epilogue): &Self::Problem, rank: usize) -> Option<Solution> {
        self.alternative(problem, epilogue, rank)
    }
}

pub(super) fn is_quicker(
    bench: &Bench,
    library: &Lt,
    step: &GemmStep,
    [candidate, best]: [&Solution; 2],
) -> Result<bool> {
    let problem = best.problem;
    let bytes_of = |matrix: Matrix| {
        (matrix.span(problem.batch) * matrix.dtype.size() as u64).next_multiple_of(ALIGNMENT)
    };
    let a = (bench.allocate)(bytes_of(problem.a))?;
    let b = (bench.allocate)(bench.calls() * bytes_of(problem.b))?;
    let bias = (bench.allocate)(step.n * step.dtype.size() as u64)?;
    let output = (bench.allocate)(bytes_of(problem.output))?;
    let workspace = (bench.allocate)(candidate.workspace_bytes().max(best.workspace_bytes()))?;

    let call = |number: u64| Call {
        problem,
        a: a.address(),
        b: b.address() + number * bytes_of(problem.b),
        c: output.address(),
        output: output.address(),
        bias: best.epilogue.has_bias().then(|| bias.address()),
        scalars: scalar_words(step.dtype, 1.0, f64::from(step.c.is_some())),
        workspace: workspace.address(),
    };
    bench.is_quicker([candidate, best], &[&a, &b, &bias, &output], |solution, number| {
        library.launch(bench.stream, &call(number), solution)
    })
}

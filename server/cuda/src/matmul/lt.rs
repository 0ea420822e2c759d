//! One call of cuBLASLt, with one of the algorithms that its heuristic offers.

use std::ffi::c_void;

use cudarc::cublaslt::sys::cublasLtEpilogue_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulAlgoConfigAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::cublasLtReductionScheme_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatrixLayout_t, cublasStatus_t, cudaDataType_t,
};
use telegpu_compiler::ir::GemmStep;
use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Result, refuse};

use super::call::Call;
use super::faults::{Fault, Faults, is_faulty_split};
use super::tiling::{Matrix, OFFERED_WORKSPACE_BYTES, Problem};
use super::types::{sum_dtype, type_names};
use crate::api::{Status, fetch, lt};
use crate::driver::{Device, Stream};

const RELU: u32 = CUBLASLT_EPILOGUE_RELU as u32;
const BIAS: u32 = CUBLASLT_EPILOGUE_BIAS as u32;
const GELU: u32 = CUBLASLT_EPILOGUE_GELU as u32;

type_names!();

/// cuBLASLt's bits for a bias and an activation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue(u32);

impl Epilogue {
    pub const NONE: Self = Self(0);

    pub fn has_bias(self) -> bool {
        self.0 & BIAS != 0
    }

    pub fn of(step: &GemmStep) -> Self {
        let activation =
            step.activation.map_or(0, |function| if function == Elementwise::Relu { RELU } else { GELU });
        Self(activation | step.bias.map_or(0, |_| BIAS))
    }
}

/// A cuBLASLt object, with the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> cublasStatus_t);

impl<T: Copy> Owned<T> {
    /// # Safety
    /// `setter` must belong to this kind of object, and `V` must be the attribute's type.
    unsafe fn set<A, V>(
        &self,
        setter: unsafe fn(T, A, *const c_void, usize) -> cublasStatus_t,
        attribute: A,
        value: V,
    ) -> Result<()> {
        // SAFETY: the caller upholds this function's contract.
        unsafe { setter(self.0, attribute, (&raw const value).cast(), size_of::<V>()) }
            .or_fail("describe a GEMM")
    }
}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is live, and not used again.
        unsafe { self.1(self.0) };
    }
}

impl Problem {
    fn operation(&self, Epilogue(epilogue): Epilogue) -> Result<Owned<cublasLtMatmulDesc_t>> {
        let scalars = data_type(sum_dtype(self.output.dtype));
        let compute = compute_type(self);
        // SAFETY: the call writes the handle, a transposition is an i32 of 1, an epilogue a u32, and the bias
        // a pointer, of which the heuristic reads only the alignment.
        unsafe {
            let raw = fetch("describe a GEMM", |raw| lt::cublasLtMatmulDescCreate(raw, compute, scalars))?;
            let operation = Owned(raw, lt::cublasLtMatmulDescDestroy);
            operation.set(
                lt::cublasLtMatmulDescSetAttribute,
                CUBLASLT_MATMUL_DESC_TRANSA,
                i32::from(self.b.transposed),
            )?;
            operation.set(
                lt::cublasLtMatmulDescSetAttribute,
                CUBLASLT_MATMUL_DESC_TRANSB,
                i32::from(self.a.transposed),
            )?;
            if epilogue != 0 {
                operation.set(lt::cublasLtMatmulDescSetAttribute, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
            }
            if epilogue & BIAS != 0 {
                operation.set(
                    lt::cublasLtMatmulDescSetAttribute,
                    CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                    256_u64,
                )?;
            }
            Ok(operation)
        }
    }

    fn layout(&self, matrix: Matrix) -> Result<Owned<cublasLtMatrixLayout_t>> {
        let dtype = data_type(matrix.dtype);
        // SAFETY: the call writes the handle, the count is an i32, and the stride an i64.
        unsafe {
            let raw = fetch("describe a matrix", |raw| {
                lt::cublasLtMatrixLayoutCreate(raw, dtype, matrix.columns, matrix.rows, matrix.pitch as i64)
            })?;
            let layout = Owned(raw, lt::cublasLtMatrixLayoutDestroy);
            if self.batch > 1 {
                let set = lt::cublasLtMatrixLayoutSetAttribute;
                layout.set(set, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, self.batch as i32)?;
                layout.set(
                    lt::cublasLtMatrixLayoutSetAttribute,
                    CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                    matrix.stride as i64,
                )?;
            }
            Ok(layout)
        }
    }
}

/// A problem with an algorithm for it.
pub struct Solution {
    pub problem: Problem,
    pub epilogue: Epilogue,
    /// The algorithm's position among those that the heuristic offers, which is 0 for the one that it expects to be best.
    pub rank: usize,
    operation: Owned<cublasLtMatmulDesc_t>,
    a: Owned<cublasLtMatrixLayout_t>,
    b: Owned<cublasLtMatrixLayout_t>,
    output: Owned<cublasLtMatrixLayout_t>,
    choice: cublasLtMatmulHeuristicResult_t,
}

// SAFETY: The descriptors are plain host memory. Once a solution has been made, only the worker's own thread uses them.
unsafe impl Send for Solution {}
// SAFETY: As above.
unsafe impl Sync for Solution {}

impl Solution {
    /// Describes the problem, and leaves the algorithm to be filled in.
    fn blank(problem: Problem, epilogue: Epilogue, rank: usize) -> Result<Self> {
        Ok(Self {
            problem,
            epilogue,
            rank,
            operation: problem.operation(epilogue)?,
            a: problem.layout(problem.a)?,
            b: problem.layout(problem.b)?,
            output: problem.layout(problem.output)?,
            // SAFETY: all zeros are a valid result.
            choice: unsafe { std::mem::zeroed() },
        })
    }

    pub fn workspace_bytes(&self) -> u64 {
        self.choice.workspaceSize as u64
    }
}

impl PartialEq for Solution {
    fn eq(&self, other: &Self) -> bool {
        self.problem == other.problem && self.epilogue == other.epilogue && self.rank == other.rank
    }
}

pub struct Lt {
    may_split_wrongly: bool,
    handle: Owned<cublasLtHandle_t>,
}

// SAFETY: cuBLASLt lets any number of threads use one handle at once.
unsafe impl Send for Lt {}
// SAFETY: as above.
unsafe impl Sync for Lt {}

impl Lt {
    pub(super) fn new(_: &Device, faults: &Faults) -> Result<Self> {
        // SAFETY: the call writes the handle.
        let raw = unsafe { fetch("start", |raw| lt::cublasLtCreate(raw)) }?;
        Ok(Self {
            may_split_wrongly: faults.has(Fault::UnevenSplitK),
            handle: Owned(raw, lt::cublasLtDestroy),
        })
    }

    /// Returns the heuristic's first choice.
    pub(super) fn solve(&self, problem: Problem, epilogue: Epilogue) -> Result<Solution> {
        let mut solution = Solution::blank(problem, epilogue, 0)?;
        let size = format!("{}×{} {}", problem.output.rows, problem.output.columns, problem.a.dtype);
        let mut workspace_bytes = Some(OFFERED_WORKSPACE_BYTES);
        while let Some(offered) = workspace_bytes {
            let best = self.algorithm(&solution, offered);
            let Some(choice) = best.map_err(|error| error.within(format_args!("a product of {size}")))?
            else {
                break;
            };
            solution.choice = choice;
            if !(self.may_split_wrongly && splits_wrongly(&choice, problem.k())) {
                return Ok(solution);
            }
            // Each split keeps its sums in the workspace, so with less of it the heuristic must choose fewer.
            let needed = solution.workspace_bytes().min(offered);
            workspace_bytes = (needed > 0).then_some(needed * 3 / 4);
        }
        refuse!(
            Unsupported,
            "cuBLASLt has no algorithm for a product of {size} on this card; try another type, or split it"
        )
    }

    /// Returns a later choice of the heuristic, unless it has none of that rank or that one is known to be faulty.
    pub(super) fn alternative(&self, problem: Problem, epilogue: Epilogue, rank: usize) -> Option<Solution> {
        let mut solution = Solution::blank(problem, epilogue, rank).ok()?;
        solution.choice = self.algorithm(&solution, OFFERED_WORKSPACE_BYTES).ok()??;
        let is_faulty = self.may_split_wrongly && splits_wrongly(&solution.choice, problem.k());
        (!is_faulty).then_some(solution)
    }

    /// Asks the heuristic for the algorithm of the solution's rank.
    fn algorithm(
        &self,
        solution: &Solution,
        workspace_bytes: u64,
    ) -> Result<Option<cublasLtMatmulHeuristicResult_t>> {
        // Split-K's partial sums may be kept in the output's type only where that is the accumulator's.
        let result = solution.problem.output.dtype;
        let mut reductions = CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        if result == sum_dtype(result) {
            reductions |= CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE as u32;
        }
        let set = lt::cublasLtMatmulPreferenceSetAttribute;
        let mut choices = vec![solution.choice; solution.rank + 1];
        let mut found = 0;
        // SAFETY: every object is live, the workspace is a u64, the others are a u32, and there is room for the results.
        unsafe {
            let raw = fetch("describe a GEMM", |raw| lt::cublasLtMatmulPreferenceCreate(raw))?;
            let preference = Owned(raw, lt::cublasLtMatmulPreferenceDestroy);
            preference.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes)?;
            preference.set(set, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reductions)?;
            for operand in [
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                preference.set(set, operand, solution.problem.alignment as u32)?;
            }
            lt::cublasLtMatmulAlgoGetHeuristic(
                self.handle.0,
                solution.operation.0,
                solution.b.0,
                solution.a.0,
                solution.output.0,
                solution.output.0,
                preference.0,
                choices.len() as i32,
                choices.as_mut_ptr(),
                &mut found,
            )
            .or_fail("choose an algorithm")?;
        }
        Ok(choices.pop().filter(|_| found as usize > solution.rank))
    }

    pub(super) fn launch(&self, stream: &Stream, call: &Call, solution: &Solution) -> Result<()> {
        // SAFETY: every object is live, the bias is a pointer, and the scalars have the declared type.
        unsafe {
            if let Some(bias) = call.bias {
                let set = lt::cublasLtMatmulDescSetAttribute;
                solution.operation.set(set, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
            }
            lt::cublasLtMatmul(
                self.handle.0,
                solution.operation.0,
                (&raw const call.scalars[0]).cast(),
                call.b as _,
                solution.b.0,
                call.a as _,
                solution.a.0,
                (&raw const call.scalars[1]).cast(),
                call.c as _,
                solution.output.0,
                call.output as _,
                solution.output.0,
                &solution.choice.algo,
                call.workspace as _,
                solution.choice.workspaceSize,
                stream.0.cast(),
            )
        }
        .or_fail("run a GEMM")
    }
}

/// Whether [`Fault::UnevenSplitK`] strikes this algorithm.
fn splits_wrongly(choice: &cublasLtMatmulHeuristicResult_t, k: u64) -> bool {
    const FAULTY_ALGORITHM: i32 = 66;
    let setting = |attribute| {
        let mut value = 0_i32;
        let mut written = 0;
        let get = (*lt::ALGORITHM_SETTING)?;
        // SAFETY: the algorithm came from the heuristic, and both attributes are an i32.
        let status =
            unsafe { get(&choice.algo, attribute, (&raw mut value).cast(), size_of::<i32>(), &mut written) };
        (status == cublasStatus_t::CUBLAS_STATUS_SUCCESS).then_some(value)
    };
    setting(CUBLASLT_ALGO_CONFIG_ID) == Some(FAULTY_ALGORITHM)
        && setting(CUBLASLT_ALGO_CONFIG_SPLITK_NUM)
            .is_none_or(|splits| is_faulty_split(k, splits.max(1) as u64))
}

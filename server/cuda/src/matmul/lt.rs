//! GEMM on cuBLASLt, with its heuristic asked once for each problem.

use std::cell::RefCell;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::rc::Rc;

use cudarc::cublaslt::sys::cublasLtEpilogue_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t, cublasLtMatrixLayout_t, cublasLtReductionScheme_t, cublasStatus_t,
    cudaDataType_t,
};
use lru::LruCache;
use telegpu_compute::Buffer;
use telegpu_compute::plan::GemmStep;
use telegpu_graph::ops::Elementwise;
use telegpu_graph::{DType, Result, refuse};

use super::{MAX_BATCH, Matmul, Matrix, OFFERED_WORKSPACE_BYTES, Problem, Site, scalar_words};
use crate::api::{Status, fetch, lt};
use crate::driver::Device;

const RELU: u32 = CUBLASLT_EPILOGUE_RELU as u32;
const BIAS: u32 = CUBLASLT_EPILOGUE_BIAS as u32;
const GELU: u32 = CUBLASLT_EPILOGUE_GELU as u32;

const REMEMBERED_PROBLEMS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

super::type_names!();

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
        // SAFETY: the caller's promise.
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
    fn operation(&self) -> Result<Owned<cublasLtMatmulDesc_t>> {
        let result = self.output.dtype;
        let scalars = data_type(if result == DType::I32 { result } else { result.accumulator() });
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
            if self.epilogue != 0 {
                operation.set(
                    lt::cublasLtMatmulDescSetAttribute,
                    CUBLASLT_MATMUL_DESC_EPILOGUE,
                    self.epilogue,
                )?;
            }
            if self.epilogue & BIAS != 0 {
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
        let (dtype, pitch) = (data_type(matrix.dtype), matrix.columns as i64);
        // SAFETY: the call writes the handle, the count is an i32, and the stride an i64.
        unsafe {
            let raw = fetch("describe a matrix", |raw| {
                lt::cublasLtMatrixLayoutCreate(raw, dtype, matrix.columns, matrix.rows, pitch)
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

/// A problem with the algorithm that the heuristic chose for it.
pub(super) struct Solution {
    problem: Problem,
    operation: Owned<cublasLtMatmulDesc_t>,
    a: Owned<cublasLtMatrixLayout_t>,
    b: Owned<cublasLtMatrixLayout_t>,
    output: Owned<cublasLtMatrixLayout_t>,
    choice: cublasLtMatmulHeuristicResult_t,
}

impl PartialEq for Solution {
    fn eq(&self, other: &Self) -> bool {
        self.problem == other.problem
    }
}

pub struct Lt {
    solutions: RefCell<LruCache<Problem, Rc<Solution>>>,
    preference: Owned<cublasLtMatmulPreference_t>,
    handle: Owned<cublasLtHandle_t>,
}

impl Lt {
    pub(super) fn new(_: &Device) -> Result<Self> {
        // The other schemes would add split-K's partial sums in the output's type.
        let reduction = cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: both calls write their handle, the workspace is a u64, and the mask a u32.
        unsafe {
            let handle = Owned(fetch("start", |raw| lt::cublasLtCreate(raw))?, lt::cublasLtDestroy);
            let raw = fetch("start", |raw| lt::cublasLtMatmulPreferenceCreate(raw))?;
            let preference = Owned(raw, lt::cublasLtMatmulPreferenceDestroy);
            let set = lt::cublasLtMatmulPreferenceSetAttribute;
            preference.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, OFFERED_WORKSPACE_BYTES)?;
            preference.set(set, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction)?;
            Ok(Self { solutions: RefCell::new(LruCache::new(REMEMBERED_PROBLEMS)), preference, handle })
        }
    }

    pub(super) fn prepare(&self, step: &GemmStep) -> Result<Matmul> {
        let activation =
            step.activation.map_or(0, |function| if function == Elementwise::Relu { RELU } else { GELU });
        let epilogue = activation | step.bias.map_or(0, |_| BIAS);
        let (parts, leftover) = match self.solve_parts(step, epilogue) {
            Err(_) if epilogue != 0 => (self.solve_parts(step, 0)?, step.epilogue()),
            parts => (parts?, None),
        };
        let workspace_bytes = parts.iter().map(|part| part.choice.workspaceSize as u64).max().unwrap_or(0);
        Ok(Matmul { problem: Problem::of(step, epilogue, step.batch), parts, workspace_bytes, leftover })
    }

    fn solve_parts(&self, step: &GemmStep, epilogue: u32) -> Result<Vec<Rc<Solution>>> {
        let mut solutions = self.solutions.borrow_mut();
        let parts = (0..step.batch).step_by(MAX_BATCH as usize).map(|first| {
            let problem = Problem::of(step, epilogue, MAX_BATCH.min(step.batch - first));
            solutions.try_get_or_insert(problem, || self.solve(problem).map(Rc::new)).cloned()
        });
        parts.collect()
    }

    fn solve(&self, problem: Problem) -> Result<Solution> {
        let operation = problem.operation()?;
        let (a, b, output) =
            (problem.layout(problem.a)?, problem.layout(problem.b)?, problem.layout(problem.output)?);
        let (handle, preference, mut found) = (self.handle.0, self.preference.0, 0);
        // SAFETY: every object is live, there is room for one result, and all zeros are a valid one.
        let choice = unsafe {
            fetch("choose an algorithm", |choice| {
                lt::cublasLtMatmulAlgoGetHeuristic(
                    handle,
                    operation.0,
                    b.0,
                    a.0,
                    output.0,
                    output.0,
                    preference,
                    1,
                    choice,
                    &mut found,
                )
            })
        };
        let size = format!("{}×{} {}", problem.output.rows, problem.output.columns, problem.a.dtype);
        let choice = choice.map_err(|error| error.within(format_args!("a product of {size}")))?;
        if found == 0 {
            refuse!(
                Unsupported,
                "cuBLASLt has no algorithm for a product of {size} on this card; try another type, or split it"
            );
        }
        Ok(Solution { problem, operation, a, b, output, choice })
    }

    pub(super) fn launch(&self, site: Site, step: &GemmStep, matmul: &Matmul) -> Result<()> {
        let Site { stream, workspace, bindings, .. } = site;
        let (c, words) = (step.c.unwrap_or(step.output), scalar_words(step, &bindings.scalars));
        let scalar = |index: usize| (&raw const words[index]).cast::<c_void>();
        for (index, part) in matmul.parts.iter().enumerate() {
            let start =
                |place, matrix: Matrix| matrix.at(bindings.buffer(place).address(), index as u64 * MAX_BATCH);
            // SAFETY: every object is live, the bias is a pointer, and the scalars have the declared type.
            unsafe {
                if let Some(bias) = step.bias.filter(|_| matmul.leftover.is_none()) {
                    part.operation.set(
                        lt::cublasLtMatmulDescSetAttribute,
                        CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                        bindings.buffer(bias).address(),
                    )?;
                }
                lt::cublasLtMatmul(
                    self.handle.0,
                    part.operation.0,
                    scalar(0),
                    start(step.b, part.problem.b),
                    part.b.0,
                    start(step.a, part.problem.a),
                    part.a.0,
                    scalar(1),
                    start(c, part.problem.output),
                    part.output.0,
                    start(step.output, part.problem.output),
                    part.output.0,
                    &part.choice.algo,
                    workspace as *mut c_void,
                    part.choice.workspaceSize,
                    stream.0.cast(),
                )
            }
            .or_fail("run a GEMM")?;
        }
        Ok(())
    }
}

//! GEMM on cuBLASLt, with its heuristic asked once for each problem.
//!
//! cuBLASLt is column-major, so each product is computed as `Dᵀ = Bᵀ·Aᵀ`, which moves no data.

use std::cell::RefCell;
use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::rc::Rc;

use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
use cudarc::cublaslt::sys::{
    cublasComputeType_t, cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatmulHeuristicResult_t,
    cublasLtMatmulPreference_t, cublasLtMatrixLayout_t, cublasLtReductionScheme_t, cublasStatus_t,
    cudaDataType_t,
};
use lru::LruCache;
use telegpu_compute::plan::GemmStep;
use telegpu_compute::{Bindings, Buffer};
use telegpu_graph::{DType, Result, refuse};

use crate::api::{Status, fetch, lt};
use crate::driver::{Device, DeviceBuffer, Stream};

const OFFERED_WORKSPACE_BYTES: u64 = 32 << 20;
const REMEMBERED_PROBLEMS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// Kernels put the batch in a grid dimension that ends at 65,535. Parts of this size also keep
/// the 256-byte alignment that the heuristic assumes.
const MAX_BATCH: u64 = 32_768;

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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    dtype: DType,
    a: Matrix,
    b: Matrix,
    output: Matrix,
    batch: u64,
}

/// As stored, row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Matrix {
    rows: u64,
    columns: u64,
    stride: u64,
    transposed: bool,
}

impl Problem {
    fn of(step: &GemmStep, batch: u64) -> Self {
        let matrix = |rows, columns, stride, transposed| {
            let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
            Matrix { rows, columns, stride, transposed }
        };
        Self {
            dtype: step.dtype,
            a: matrix(step.m, step.k, step.stride_a, step.trans_a),
            b: matrix(step.k, step.n, step.stride_b, step.trans_b),
            output: matrix(step.m, step.n, step.m * step.n, false),
            batch,
        }
    }

    fn operation(&self) -> Result<Owned<cublasLtMatmulDesc_t>> {
        let compute = match self.dtype.accumulator() {
            DType::F64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
            _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
        };
        let scalars = data_type(self.dtype.accumulator());
        // SAFETY: the call writes the handle, and both attributes are an i32 in which 1 means transposed.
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
            Ok(operation)
        }
    }

    fn layout(&self, matrix: Matrix) -> Result<Owned<cublasLtMatrixLayout_t>> {
        let (dtype, pitch) = (data_type(self.dtype), matrix.columns as i64);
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

fn data_type(dtype: DType) -> cudaDataType_t {
    match dtype {
        DType::F64 => cudaDataType_t::CUDA_R_64F,
        DType::F32 => cudaDataType_t::CUDA_R_32F,
        DType::F16 => cudaDataType_t::CUDA_R_16F,
        DType::BF16 => cudaDataType_t::CUDA_R_16BF,
    }
}

/// A problem with the algorithm that the heuristic chose for it.
struct Solution {
    problem: Problem,
    operation: Owned<cublasLtMatmulDesc_t>,
    a: Owned<cublasLtMatrixLayout_t>,
    b: Owned<cublasLtMatrixLayout_t>,
    output: Owned<cublasLtMatrixLayout_t>,
    choice: cublasLtMatmulHeuristicResult_t,
}

/// A GEMM step, cut into parts of the batch.
pub struct Matmul {
    step: GemmStep,
    parts: Vec<Rc<Solution>>,
}

impl Matmul {
    pub fn workspace_bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.choice.workspaceSize as u64).max().unwrap_or(0)
    }
}

pub struct Blas {
    solutions: RefCell<LruCache<Problem, Rc<Solution>>>,
    preference: Owned<cublasLtMatmulPreference_t>,
    handle: Owned<cublasLtHandle_t>,
}

impl Blas {
    pub fn new(_: &Device) -> Result<Self> {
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

    pub fn prepare(&self, step: GemmStep) -> Result<Matmul> {
        let mut solutions = self.solutions.borrow_mut();
        let parts = (0..step.batch).step_by(MAX_BATCH as usize).map(|first| {
            let problem = Problem::of(&step, MAX_BATCH.min(step.batch - first));
            solutions.try_get_or_insert(problem, || self.solve(problem).map(Rc::new)).cloned()
        });
        Ok(Matmul { parts: parts.collect::<Result<_>>()?, step })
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
        let size = format!("{}×{} {}", problem.output.rows, problem.output.columns, problem.dtype);
        let choice = choice.map_err(|error| error.within(format_args!("a product of {size}")))?;
        if found == 0 {
            refuse!(
                DeviceFault,
                "cuBLASLt has no algorithm for a product of {size} on this card; try another type, or split it"
            );
        }
        Ok(Solution { problem, operation, a, b, output, choice })
    }

    pub fn launch(&self, stream: &Stream, matmul: &Matmul, bindings: &Bindings<DeviceBuffer>) -> Result<()> {
        let step = &matmul.step;
        let (c, beta) = step.c.map_or((step.output, 0.0), |(c, beta)| (c, bindings.scalars[beta]));
        let wide = [bindings.scalars[step.alpha], beta];
        let narrow = wide.map(|scalar| scalar as f32);
        let scalar = |index: usize| -> *const c_void {
            if step.dtype == DType::F64 {
                (&raw const wide[index]).cast()
            } else {
                (&raw const narrow[index]).cast()
            }
        };
        for (index, part) in matmul.parts.iter().enumerate() {
            let start = |place, matrix: Matrix| {
                let skipped = index as u64 * MAX_BATCH * matrix.stride * step.dtype.size() as u64;
                (bindings.buffer(place).address() + skipped) as *mut c_void
            };
            // SAFETY: every object is live, and the scalars have the type that the operation declares.
            unsafe {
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
                    bindings.workspace.address() as *mut c_void,
                    bindings.workspace.bytes() as usize,
                    stream.0.cast(),
                )
            }
            .or_fail("run a GEMM")?;
        }
        Ok(())
    }
}

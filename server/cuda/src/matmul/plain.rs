//! GEMM on cuBLAS. It has no epilogue, no separate C and no fp8, so built-in kernels do those parts.

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cudaDataType_t,
};
use telegpu_compute::Buffer;
use telegpu_compute::plan::GemmStep;
use telegpu_graph::{DType, Result};

use super::{MAX_BATCH, Matmul, Matrix, OFFERED_WORKSPACE_BYTES, Problem, Site, scalar_words};
use crate::api::{Status, blas, fetch};
use crate::driver::Device;

/// With less, a call may fail.
const LEAST_WORKSPACE_BYTES: u64 = 16 << 10;
const ALIGNMENT: u64 = 256;

super::type_names!();

pub struct Plain(cublasHandle_t);

pub(super) fn prepare(step: &GemmStep) -> Matmul {
    let problem = Problem::of(step, 0, step.batch);
    let widened = [problem.a, problem.b].map(|operand| widened_bytes(operand, step.batch));
    let workspace_bytes = library_bytes(&problem) + widened[0] + widened[1];
    Matmul { problem, parts: Vec::new(), workspace_bytes, leftover: step.epilogue() }
}

fn elements(matrix: Matrix, batch: u64) -> u64 {
    matrix.rows * matrix.columns + (batch - 1) * matrix.stride
}

/// cuBLAS cannot say what it needs. It makes do with what it gets, so a small product gets little.
fn library_bytes(problem: &Problem) -> u64 {
    let sizes = [problem.a, problem.b, problem.output]
        .map(|matrix| elements(matrix, problem.batch) * matrix.dtype.size() as u64);
    sizes
        .iter()
        .sum::<u64>()
        .clamp(LEAST_WORKSPACE_BYTES, OFFERED_WORKSPACE_BYTES)
        .next_multiple_of(ALIGNMENT)
}

fn widened_bytes(operand: Matrix, batch: u64) -> u64 {
    if operand.dtype.is_fp8() { (2 * elements(operand, batch)).next_multiple_of(ALIGNMENT) } else { 0 }
}

impl Plain {
    pub(super) fn new(_: &Device) -> Result<Self> {
        // SAFETY: the first call writes the handle, which the second takes.
        unsafe {
            let library = Self(fetch("start", |raw| blas::cublasCreate_v2(raw))?);
            // By default it may add split-K's partial sums in the output's type.
            blas::cublasSetMathMode(
                library.0,
                cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
            )
            .or_fail("start")?;
            Ok(library)
        }
    }

    pub(super) fn launch(&self, site: Site, step: &GemmStep) -> Result<()> {
        let (problem, address) =
            (Problem::of(step, 0, step.batch), |place| site.bindings.buffer(place).address());
        let (own_bytes, result) = (library_bytes(&problem), address(step.output));
        let mut spare = site.workspace + own_bytes;
        // Both 16-bit types hold every fp8 value exactly.
        let wide = if step.dtype == DType::BF16 { DType::BF16 } else { DType::F16 };
        let mut operand = |matrix: Matrix, start: u64| {
            if !matrix.dtype.is_fp8() {
                return Ok((matrix, start));
            }
            let target = spare;
            spare += widened_bytes(matrix, step.batch);
            site.built_ins
                .convert(site.stream, (start, matrix.dtype), (target, wide), elements(matrix, step.batch))
                .map(|()| (Matrix { dtype: wide, ..matrix }, target))
        };
        let ((a, start_a), (b, start_b)) =
            (operand(problem.a, address(step.a))?, operand(problem.b, address(step.b))?);
        if let Some(c) = step.c.map(address).filter(|&c| c != result) {
            site.built_ins.convert(
                site.stream,
                (c, step.dtype),
                (result, step.dtype),
                elements(problem.output, step.batch),
            )?;
        }

        let words = scalar_words(step, &site.bindings.scalars);
        let operation = |matrix: Matrix| {
            if matrix.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
        };
        // SAFETY: the handle is live, the scalars have the compute type, and no extent is past an i32.
        unsafe {
            // In this order, since a new stream resets the workspace.
            blas::cublasSetStream_v2(self.0, site.stream.0.cast()).or_fail("take a stream")?;
            blas::cublasSetWorkspace_v2(self.0, site.workspace as _, own_bytes as usize)
                .or_fail("take a workspace")?;
            (0..step.batch).step_by(MAX_BATCH as usize).try_for_each(|first| {
                blas::cublasGemmStridedBatchedEx(
                    self.0,
                    operation(b),
                    operation(a),
                    step.n as i32,
                    step.m as i32,
                    step.k as i32,
                    (&raw const words[0]).cast(),
                    b.at(start_b, first),
                    data_type(b.dtype),
                    b.columns as i32,
                    b.stride as i64,
                    a.at(start_a, first),
                    data_type(a.dtype),
                    a.columns as i32,
                    a.stride as i64,
                    (&raw const words[1]).cast(),
                    problem.output.at(result, first),
                    data_type(step.dtype),
                    step.n as i32,
                    problem.output.stride as i64,
                    MAX_BATCH.min(step.batch - first) as i32,
                    compute_type(&problem),
                    cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
                )
                .or_fail("run a GEMM")
            })
        }
    }
}

impl Drop for Plain {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { blas::cublasDestroy_v2(self.0) };
    }
}

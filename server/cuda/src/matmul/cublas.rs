//! One call of cuBLAS. It has no epilogue, no separate C and no fp8, so generated kernels do those parts.

use cudarc::cublas::sys::{
    cublasComputeType_t, cublasGemmAlgo_t, cublasHandle_t, cublasMath_t, cublasOperation_t, cudaDataType_t,
};
use telegpu_graph::{DType, Result};

use super::call::Call;
use super::faults::{Fault, Faults, SMALLEST_STAGE, takes_algorithm_66};
use super::tiling::{Matrix, OFFERED_WORKSPACE_BYTES, Problem};
use super::types::type_names;
use crate::api::{Status, blas, fetch};
use crate::driver::{Device, Stream};

/// With less workspace than this, a call may fail.
const LEAST_WORKSPACE_BYTES: u64 = 16 << 10;

type_names!();

pub struct Cublas(cublasHandle_t);

// SAFETY: any thread may use a handle, as long as no other does at the same time.
unsafe impl Send for Cublas {}

/// cuBLAS cannot say what it needs. It makes do with what it gets, so a small product gets little.
pub(super) fn workspace_bytes(problem: &Problem, faults: &Faults) -> u64 {
    let sizes = [problem.a, problem.b, problem.output]
        .map(|matrix| matrix.elements(problem.batch) * matrix.dtype.size() as u64);
    let mut bytes = sizes.iter().sum::<u64>();
    if faults.has(Fault::UnevenSplitK) && takes_algorithm_66(problem.a.dtype, problem.tf32) {
        // `tiling` has made k a multiple of a stage, which only more splits than this can get wrong.
        bytes = bytes.min(SMALLEST_STAGE * problem.output.elements(problem.batch) * size_of::<f32>() as u64);
    }
    bytes.clamp(LEAST_WORKSPACE_BYTES, OFFERED_WORKSPACE_BYTES)
}

impl Cublas {
    pub(super) fn new(_: &Device) -> Result<Self> {
        // SAFETY: the first call writes the handle, which the second takes.
        unsafe {
            let library = Self(fetch("start", |raw| blas::cublasCreate_v2(raw))?);
            // By default, cuBLAS may add split-K's partial sums in the output's type, which loses precision.
            blas::cublasSetMathMode(
                library.0,
                cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION,
            )
            .or_fail("start")?;
            Ok(library)
        }
    }

    pub(super) fn launch(&self, stream: &Stream, call: &Call, workspace_bytes: u64) -> Result<()> {
        let Problem { a, b, output, batch, .. } = call.problem;
        let operation = |matrix: Matrix| {
            if matrix.transposed { cublasOperation_t::CUBLAS_OP_T } else { cublasOperation_t::CUBLAS_OP_N }
        };
        // SAFETY: the handle is live, the scalars have the compute type, and no extent or pitch is past an i32.
        unsafe {
            // The stream comes first, since a new stream resets the workspace.
            blas::cublasSetStream_v2(self.0, stream.0.cast()).or_fail("take a stream")?;
            blas::cublasSetWorkspace_v2(self.0, call.workspace as _, workspace_bytes as usize)
                .or_fail("take a workspace")?;
            blas::cublasGemmStridedBatchedEx(
                self.0,
                operation(b),
                operation(a),
                output.columns as i32,
                output.rows as i32,
                call.problem.k() as i32,
                (&raw const call.scalars[0]).cast(),
                call.b as _,
                data_type(b.dtype),
                b.pitch as i32,
                b.stride as i64,
                call.a as _,
                data_type(a.dtype),
                a.pitch as i32,
                a.stride as i64,
                (&raw const call.scalars[1]).cast(),
                call.output as _,
                data_type(output.dtype),
                output.pitch as i32,
                output.stride as i64,
                batch as i32,
                compute_type(&call.problem),
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
            .or_fail("run a GEMM")
        }
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { blas::cublasDestroy_v2(self.0) };
    }
}

//! GEMM on cuBLASLt, or on cuBLAS where the server was told to do without.
//!
//! Both are column-major, so each product is computed as `Dᵀ = Bᵀ·Aᵀ`, which moves no data.

mod lt;
mod plain;

use std::rc::Rc;

use telegpu_compute::Bindings;
use telegpu_compute::plan::{GemmStep, MapStep};
use telegpu_graph::{DType, Result};

use crate::driver::{Device, DeviceBuffer, Stream};
use crate::kernels::BuiltIns;
use crate::libraries::Selection;

const OFFERED_WORKSPACE_BYTES: u64 = 32 << 20;
/// Kernels put the batch in a grid dimension that ends at 65,535. Parts of this size also keep
/// the 256-byte alignment that the heuristic assumes.
const MAX_BATCH: u64 = 32_768;

pub enum Blas {
    Lt(lt::Lt),
    Plain(plain::Plain),
}

/// A GEMM step, made ready. Equal ones run the same kernels.
#[derive(PartialEq)]
pub struct Matmul {
    problem: Problem,
    /// cuBLASLt's choice for each part of the batch.
    parts: Vec<Rc<lt::Solution>>,
    pub workspace_bytes: u64,
    /// The bias and activation, if the library has no kernel that includes them.
    leftover: Option<MapStep>,
}

/// What a launch works with.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub stream: &'a Stream,
    pub built_ins: &'a BuiltIns,
    pub workspace: u64,
    pub bindings: &'a Bindings<DeviceBuffer>,
}

impl Blas {
    pub fn new(device: &Device, selection: &Selection) -> Result<Self> {
        selection.load_blas()?;
        if selection.skips_cublaslt {
            plain::Plain::new(device).map(Self::Plain)
        } else {
            lt::Lt::new(device).map(Self::Lt)
        }
    }

    pub fn prepare(&self, step: &GemmStep) -> Result<Matmul> {
        match self {
            Self::Lt(library) => library.prepare(step),
            Self::Plain(_) => Ok(plain::prepare(step)),
        }
    }

    pub fn launch(&self, site: Site, step: &GemmStep, matmul: &Matmul) -> Result<()> {
        match self {
            Self::Lt(library) => library.launch(site, step, matmul)?,
            Self::Plain(library) => library.launch(site, step)?,
        }
        matmul
            .leftover
            .iter()
            .try_for_each(|epilogue| site.built_ins.map(site.stream, epilogue, site.bindings))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Problem {
    tf32: bool,
    /// cuBLASLt's bits for bias and activation.
    epilogue: u32,
    a: Matrix,
    b: Matrix,
    output: Matrix,
    batch: u64,
}

/// As stored, row-major.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Matrix {
    dtype: DType,
    rows: u64,
    columns: u64,
    stride: u64,
    transposed: bool,
}

impl Matrix {
    /// Where a batch that starts at `address` has its matrix number `index`.
    fn at(&self, address: u64, index: u64) -> *mut std::ffi::c_void {
        (address + index * self.stride * self.dtype.size() as u64) as _
    }
}

impl Problem {
    fn of(step: &GemmStep, epilogue: u32, batch: u64) -> Self {
        let matrix = |dtype, rows, columns, stride, transposed| {
            let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
            Matrix { dtype, rows, columns, stride, transposed }
        };
        Self {
            tf32: step.tf32,
            epilogue,
            a: matrix(step.a_dtype, step.m, step.k, step.stride_a, step.trans_a),
            b: matrix(step.b_dtype, step.k, step.n, step.stride_b, step.trans_b),
            output: matrix(step.dtype, step.m, step.n, step.m * step.n, false),
            batch,
        }
    }
}

/// Alpha and beta, each in the low bytes of a word. The planner scales integers in a step of its own.
fn scalar_words(step: &GemmStep, scalars: &[f64]) -> [u64; 2] {
    let values = [scalars[step.alpha], step.c.map_or(0.0, |_| scalars[step.beta])];
    match step.dtype {
        DType::F64 => values.map(f64::to_bits),
        DType::I32 => [1, 0],
        _ => values.map(|scalar| (scalar as f32).to_bits().into()),
    }
}

/// cudarc declares the two libraries' common types once for each.
macro_rules! type_names {
    () => {
        fn data_type(dtype: DType) -> cudaDataType_t {
            match dtype {
                DType::F64 => cudaDataType_t::CUDA_R_64F,
                DType::F32 => cudaDataType_t::CUDA_R_32F,
                DType::F16 => cudaDataType_t::CUDA_R_16F,
                DType::BF16 => cudaDataType_t::CUDA_R_16BF,
                DType::F8E4M3 => cudaDataType_t::CUDA_R_8F_E4M3,
                DType::F8E5M2 => cudaDataType_t::CUDA_R_8F_E5M2,
                DType::I8 | DType::Bool => cudaDataType_t::CUDA_R_8I,
                DType::I32 => cudaDataType_t::CUDA_R_32I,
                DType::I64 => cudaDataType_t::CUDA_R_64I,
            }
        }

        fn compute_type(problem: &Problem) -> cublasComputeType_t {
            match problem.output.dtype {
                DType::F64 => cublasComputeType_t::CUBLAS_COMPUTE_64F,
                DType::I32 => cublasComputeType_t::CUBLAS_COMPUTE_32I,
                _ if problem.tf32 => cublasComputeType_t::CUBLAS_COMPUTE_32F_FAST_TF32,
                _ => cublasComputeType_t::CUBLAS_COMPUTE_32F,
            }
        }
    };
}
use type_names;

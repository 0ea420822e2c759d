//! Element types and scalars in the forms that cuBLASLt and cuBLAS take.

use telegpu_graph::DType;

/// The type in which the library sums products of `dtype`, and takes alpha and beta.
pub(super) fn sum_dtype(dtype: DType) -> DType {
    if dtype.is_integer() { DType::I32 } else { dtype.accumulator() }
}

/// The planner scales integers in a step of its own, so their alpha is 1.
pub(super) fn scalar_words(result: DType, alpha: f64, beta: f64) -> [u64; 2] {
    match result {
        DType::F64 => [alpha, beta].map(f64::to_bits),
        DType::I32 => [1, beta as u64],
        _ => [alpha, beta].map(|scalar| (scalar as f32).to_bits().into()),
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
                _ => unreachable!("the shape rule of a GEMM admits only these types"),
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
pub(super) use type_names;

//! A GEMM on this machine's CPU, which the server's times are compared with.

use gemm::Parallelism;
use rayon::{ThreadPool, ThreadPoolBuilder};
use telegpu_graph::{Reason, Result};

/// It has a pool of its own, since a forked Python process would inherit rayon's global pool without its threads.
pub struct LocalGemm(ThreadPool);

impl LocalGemm {
    pub fn start() -> Result<Self> {
        ThreadPoolBuilder::new().build().map(Self).map_err(|error| {
            Reason::Internal.error(format!("cannot start the threads for a GEMM on this machine: {error}"))
        })
    }

    /// Multiplies a square matrix by itself, on all cores or on the calling thread.
    pub fn square(&self, matrix: &[f32], size: usize, product: &mut [f32], is_parallel: bool) {
        if is_parallel {
            self.0.install(|| square(matrix, size, product, Parallelism::Rayon(0)));
        } else {
            square(matrix, size, product, Parallelism::None);
        }
    }
}

#[allow(unsafe_code)]
#[rustfmt::skip]
fn square(matrix: &[f32], size: usize, product: &mut [f32], threads: Parallelism) {
    assert!(matrix.len() == size * size && product.len() == size * size);
    let pitch = size as isize;
    // SAFETY: Each matrix is dense and has `size` rows and columns, as was just checked.
    unsafe {
        gemm::gemm(
            size, size, size,
            product.as_mut_ptr(), 1, pitch, false,
            matrix.as_ptr(), 1, pitch,
            matrix.as_ptr(), 1, pitch,
            0.0, 1.0, false, false, false, threads,
        );
    }
}

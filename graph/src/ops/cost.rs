//! The estimate of work from which the scheduler predicts how long a launch takes.

use crate::DType;

/// What one run of an operation asks of a device.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cost {
    /// The type that `flops` are in.
    pub dtype: DType,
    pub flops: f64,
    pub bytes_moved: f64,
    /// Matrix products, each of which has a cost however small it is.
    pub products: f64,
}

impl Default for Cost {
    fn default() -> Self {
        Self { dtype: DType::F32, flops: 0.0, bytes_moved: 0.0, products: 0.0 }
    }
}

impl Cost {
    /// The cost of work that only moves this many bytes.
    pub fn moving(bytes_moved: f64) -> Self {
        Self { bytes_moved, ..Self::default() }
    }
}

/// Counts the points of a space that may be too large for an integer.
pub(super) fn volume(extents: &[u64]) -> f64 {
    extents.iter().map(|&extent| extent as f64).product()
}

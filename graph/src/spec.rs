//! A tensor's type and shape.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::limits::MAX_RANK;
use crate::{DType, IntoShape, Result, refuse};

/// A type and a shape whose size in bytes is known to fit in 63 bits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TensorSpec {
    dtype: DType,
    shape: Arc<[u64]>,
}

impl TensorSpec {
    /// Fails if the shape has too many axes or elements.
    pub fn new(dtype: DType, shape: impl IntoShape) -> Result<Self> {
        let shape = shape.into_shape()?;
        check_rank(shape.len())?;
        // Empty axes are skipped, so that strides over the other axes cannot overflow either.
        let bytes =
            shape.iter().try_fold(dtype.size() as u64, |bytes, &extent| bytes.checked_mul(extent.max(1)));
        if bytes.is_none_or(|bytes| bytes > i64::MAX as u64) {
            refuse!(
                ShapeOverflow,
                "a {} tensor of {dtype} would pass 2⁶³ bytes; check the shape",
                Dims(&shape)
            );
        }
        Ok(Self { dtype, shape: shape.into() })
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &[u64] {
        &self.shape
    }

    /// The [`shape`](Self::shape) as `usize`, for indexing.
    pub fn dims(&self) -> Vec<usize> {
        self.shape.iter().map(|&extent| usize::try_from(extent).unwrap_or(usize::MAX)).collect()
    }

    /// Returns a spec of the same type with another shape.
    pub fn reshaped(&self, shape: impl IntoShape) -> Result<Self> {
        Self::new(self.dtype, shape)
    }

    /// The number of elements, which is 1 for a scalar.
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The size of the elements together.
    pub fn bytes(&self) -> u64 {
        self.elements() * self.dtype.size() as u64
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", Dims(&self.shape), self.dtype)
    }
}

pub fn check_rank(rank: usize) -> Result<()> {
    if rank > MAX_RANK {
        refuse!(
            ShapeOverflow,
            "the shape has {rank} dimensions and the limit is {MAX_RANK}; merge some of them"
        );
    }
    Ok(())
}

/// A shape, shown as `3×4`.
pub struct Dims<'a, T>(pub &'a [T]);

impl<T: fmt::Display> fmt::Display for Dims<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [] => f.write_str("scalar"),
            [length] => write!(f, "[{length}]"),
            [first, rest @ ..] => {
                write!(f, "{first}")?;
                rest.iter().try_for_each(|extent| write!(f, "×{extent}"))
            }
        }
    }
}

/// The shape that NumPy's rules stretch both shapes to, if there is one.
pub fn broadcast(left: &[u64], right: &[u64]) -> Option<Vec<u64>> {
    let (long, short) = if left.len() >= right.len() { (left, right) } else { (right, left) };
    let mut shape = long.to_vec();
    for (extent, &other) in shape.iter_mut().rev().zip(short.iter().rev()) {
        if *extent == 1 {
            *extent = other;
        } else if other != 1 && other != *extent {
            return None;
        }
    }
    Some(shape)
}

/// Returns the distance in elements between neighbours along each axis of a dense tensor.
pub fn dense_strides(shape: &[u64]) -> Vec<i64> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product::<u64>() as i64).collect()
}

/// The strides that read a dense tensor as if it were broadcast to `rank` axes.
pub fn broadcast_strides(shape: &[u64], rank: usize) -> Vec<i64> {
    let own = dense_strides(shape)
        .into_iter()
        .zip(shape)
        .map(|(stride, &extent)| if extent == 1 { 0 } else { stride });
    std::iter::repeat_n(0, rank - shape.len()).chain(own).collect()
}

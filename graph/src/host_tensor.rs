//! A tensor in host memory.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::{DType, Element, IntoShape, Result, Scalar, TensorSpec, refuse, with_element};

const _: () = assert!(cfg!(target_endian = "little"), "tensor bytes are read in place as little-endian");

/// Row-major, little-endian values with their type and shape. Cloning shares the bytes.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostTensor {
    spec: TensorSpec,
    bytes: Bytes,
}

struct Values<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Values<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl HostTensor {
    /// Takes a `Vec` without copying it, or copies a slice.
    pub fn new<T: Element>(shape: impl IntoShape, values: impl Into<Vec<T>>) -> Result<Self> {
        let spec = TensorSpec::new(T::DTYPE, shape)?;
        let values = values.into();
        if values.len() as u64 != spec.elements() {
            refuse!(
                InvalidTensor,
                "a {spec} tensor has {} values, but {} were given; correct the shape or the values",
                spec.elements(),
                values.len()
            );
        }
        Ok(Self { spec, bytes: Bytes::from_owner(Values(values)) })
    }

    /// Takes row-major, little-endian bytes without copying them.
    pub fn from_bytes(spec: TensorSpec, bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        if bytes.len() as u64 != spec.bytes() {
            refuse!(
                InvalidTensor,
                "a {spec} tensor takes {} bytes, but {} were given; correct the type, the shape or the data",
                spec.bytes(),
                bytes.len()
            );
        }
        Ok(Self { spec, bytes })
    }

    /// The type and the shape.
    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.spec.dtype()
    }

    /// The extents, outermost first.
    pub fn shape(&self) -> &[u64] {
        self.spec.shape()
    }

    /// The [`shape`](Self::shape) as `usize`, for indexing.
    pub fn dims(&self) -> Vec<usize> {
        self.spec.dims()
    }

    /// The elements' bytes, row-major and little-endian.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Copies the values out. `T` must be the tensor's own type: see [`cast`](Self::cast).
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        if T::DTYPE != self.dtype() {
            refuse!(TypeMismatch, "the tensor holds {}, not {}; cast it first", self.dtype(), T::DTYPE);
        }
        Ok(bytemuck::pod_collect_to_vec(&self.bytes))
    }

    /// Converts every value to f64. That is exact, except for an integer past 2⁵³.
    pub fn to_f64_vec(&self) -> Vec<f64> {
        with_element!(self.dtype(), T => self.values::<T>().map(Element::to_f64).collect())
    }

    /// Like [`to_f64_vec`](Self::to_f64_vec), but it converts one value at a time.
    pub fn iter_f64(&self) -> Box<dyn Iterator<Item = f64> + '_> {
        with_element!(self.dtype(), T => Box::new(self.values::<T>().map(Element::to_f64)))
    }

    /// The element at a row-major position, which must lie in the tensor.
    pub fn at(&self, position: u64) -> Scalar {
        let bytes = &self.bytes[position as usize * self.dtype().size()..][..self.dtype().size()];
        with_element!(self.dtype(), T => Scalar::of(bytemuck::pod_read_unaligned::<T>(bytes)))
    }

    /// The elements in row-major order, each as an integer or a float.
    pub fn scalars(&self) -> impl Iterator<Item = Scalar> {
        (0..self.spec.elements()).map(|position| self.at(position))
    }

    /// Converts each value as [`Element::from_f64`] and [`Element::from_i64`] do.
    pub fn from_scalars(spec: &TensorSpec, values: impl IntoIterator<Item = Scalar>) -> Result<Self> {
        with_element!(spec.dtype(), T => Self::new(spec.shape(), values.into_iter().map(Scalar::to).collect::<Vec<T>>()))
    }

    /// Converts to another type, as ONNX's `Cast` does.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if dtype == self.dtype() {
            return Ok(self.clone());
        }
        with_element!(self.dtype(), From => with_element!(dtype, To => {
            Self::new(self.shape(), self.values::<From>().map(|value| Scalar::of(value).to()).collect::<Vec<To>>())
        }))
    }

    /// Like [`cast`](Self::cast), but it may only round floats. A value that would not survive is an error.
    pub fn convert(&self, dtype: DType) -> Result<Self> {
        let converted = self.cast(dtype)?;
        let survives = |(before, after): &(Scalar, Scalar)| match (*before, *after) {
            (before, after @ (Scalar::Int(_) | Scalar::Unsigned(_))) => before.whole() == after.whole(),
            // Rounding shrinks a value by less than an eighth. A larger loss means that fp8 has saturated, where
            // other types overflow.
            (before, Scalar::Float(after)) => {
                let before = before.to::<f64>().abs();
                let after = after.abs();
                before.is_nan()
                    || (before.is_finite() == after.is_finite() && before <= 1.125 * after.max(1.0))
            }
        };
        if dtype != self.dtype()
            && let Some((lost, _)) = self.scalars().zip(converted.scalars()).find(|pair| !survives(pair))
        {
            refuse!(
                InvalidTensor,
                "{dtype} cannot hold {:e}; scale or round the values, or use a wider type",
                lost.to::<f64>()
            );
        }
        Ok(converted)
    }

    fn values<T: Element>(&self) -> impl Iterator<Item = T> {
        self.bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }
}

impl fmt::Debug for HostTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostTensor({})", self.spec)
    }
}

#[cfg(feature = "ndarray")]
impl HostTensor {
    /// Copies an array of any memory layout.
    pub fn from_array<T: Element, D: ndarray::Dimension>(array: &ndarray::ArrayRef<T, D>) -> Result<Self> {
        let values = array.as_slice().map_or_else(|| array.iter().copied().collect(), <[T]>::to_vec);
        Self::new(array.shape(), values)
    }

    /// Copies the values into an array of the rank that `D` names.
    pub fn to_array<T: Element, D: ndarray::Dimension>(&self) -> Result<ndarray::Array<T, D>> {
        match ndarray::ArrayD::from_shape_vec(self.dims(), self.to_vec()?)
            .and_then(|array| array.into_dimensionality())
        {
            Ok(array) => Ok(array),
            Err(_) => {
                refuse!(ShapeMismatch, "a {} tensor does not have that array's rank; use ArrayD", self.spec)
            }
        }
    }
}

//! A tensor whose values stay in their file until they are wanted.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use ndarray::{ArrayD, ShapeBuilder};
use parking_lot::Mutex;
use telegpu_graph::{DType, HostTensor, Scalar, Size, TensorSpec, with_element};

use crate::content::check_length;

/// A tensor larger than this goes between file and device in pieces.
pub const HELD_WHOLE_BYTES: u64 = 16 << 20;

pub struct StoredTensor {
    pub spec: TensorSpec,
    /// A table states no type and no rank: one column of it may be a vector, and its integers may be floats.
    pub is_table: bool,
    values: Values,
}

/// How large a tensor's values are, without their signs and fractions.
#[derive(Default)]
pub struct Magnitudes {
    pub largest: u128,
    /// This is the largest of the sums along one axis.
    pub largest_sum: u128,
}

enum Values {
    Parsed(HostTensor),
    Raw(Raw),
}

#[derive(Clone)]
struct Raw {
    file: Arc<Mutex<File>>,
    offset: u64,
    encoding: Encoding,
}

#[derive(Clone, Copy)]
pub struct Encoding {
    pub dtype: DType,
    pub is_big_endian: bool,
    pub is_column_major: bool,
}

impl StoredTensor {
    pub(crate) fn of_matrix(values: HostTensor) -> Self {
        Self { spec: values.spec().clone(), is_table: false, values: Values::Parsed(values) }
    }

    pub(crate) fn of_table(values: HostTensor) -> Self {
        Self { is_table: true, ..Self::of_matrix(values) }
    }

    /// Describes values that start at `offset`. Also gives the number of bytes that follow them.
    pub(crate) fn in_file(
        file: File,
        offset: u64,
        encoding: Encoding,
        shape: Vec<u64>,
    ) -> Result<(Self, u64)> {
        let spec = TensorSpec::new(encoding.dtype, shape)?;
        let found = file.metadata()?.len().saturating_sub(offset);
        let length = spec.bytes();
        check_length(found, length)?;
        Ok((
            Self {
                spec,
                is_table: false,
                values: Values::Raw(Raw { file: Arc::new(Mutex::new(file)), offset, encoding }),
            },
            found - length,
        ))
    }

    pub fn is_text(&self) -> bool {
        matches!(self.values, Values::Parsed(_))
    }

    /// Gives the type that the tensor has unless another is asked for.
    pub fn own_dtype(&self) -> DType {
        if self.is_table { DType::F64 } else { self.spec.dtype() }
    }

    /// Makes a large column-major matrix its own transpose, which needs no reordering. Says whether it did.
    pub fn transpose_if_cheaper(&mut self) -> Result<bool> {
        let (Values::Raw(raw), &[rows, columns]) = (&mut self.values, self.spec.shape()) else {
            return Ok(false);
        };
        let is_cheaper =
            self.spec.bytes() > HELD_WHOLE_BYTES && std::mem::take(&mut raw.encoding.is_column_major);
        if is_cheaper {
            self.spec = self.spec.reshaped([columns, rows])?;
        }
        Ok(is_cheaper)
    }

    pub fn load(&self) -> Result<HostTensor> {
        let raw = match &self.values {
            Values::Parsed(values) => {
                return Ok(HostTensor::from_bytes(self.spec.clone(), values.bytes().clone())?);
            }
            Values::Raw(raw) => raw,
        };
        let everything = 0..self.spec.elements();
        if raw.encoding.is_column_major {
            return with_element!(self.spec.dtype(), T => {
                let values = raw.read(everything)?.to_vec::<T>()?;
                to_row_major(values, self.spec.shape())
            });
        }
        Ok(HostTensor::from_bytes(self.spec.clone(), raw.read(everything)?.bytes().clone())?)
    }

    /// Goes through the values piece by piece, and sums them along `axis`.
    pub fn magnitudes(&self, axis: usize) -> Result<Magnitudes> {
        const PIECE: u64 = 1 << 20;
        let mut found = Magnitudes::default();
        let elements = self.spec.elements();
        let shape = self.spec.shape();
        let terms = shape.get(axis).copied().unwrap_or(1);
        // The terms of one sum lie this far apart in the file, so this many sums are open at a time.
        let stride: u64 = match &self.values {
            Values::Raw(raw) if raw.encoding.is_column_major => shape.iter().take(axis).product(),
            _ => shape.iter().skip(axis + 1).product(),
        };
        let mut sums = vec![0_u64; stride.min(elements) as usize];
        let mut position = 0;
        while position < elements {
            let piece = match &self.values {
                Values::Parsed(values) => values.clone(),
                Values::Raw(raw) => raw.read(position..elements.min(position + PIECE))?,
            };
            for value in piece.scalars() {
                let value = if let Scalar::Unsigned(value) = value {
                    value
                } else {
                    value.to::<i64>().unsigned_abs()
                };
                let sum = &mut sums[(position % stride) as usize];
                let is_first_term = (position / stride).is_multiple_of(terms);
                *sum = if is_first_term { value } else { sum.saturating_add(value) };
                found.largest = found.largest.max(value.into());
                found.largest_sum = found.largest_sum.max((*sum).into());
                position += 1;
            }
        }
        Ok(found)
    }

    /// Gives a function that reads a range of the values, if the tensor is too large to hold and lies in row-major order.
    pub fn piece_reader(&self) -> Option<impl Fn(Range<u64>) -> Result<HostTensor> + Send + Sync + use<>> {
        match &self.values {
            Values::Raw(raw) if self.spec.bytes() > HELD_WHOLE_BYTES && !raw.encoding.is_column_major => {
                let raw = raw.clone();
                Some(move |range| raw.read(range))
            }
            _ => None,
        }
    }
}

impl Raw {
    /// Reads a range of the elements as a vector, in the file's order.
    fn read(&self, elements: Range<u64>) -> Result<HostTensor> {
        let Encoding { dtype, is_big_endian, .. } = self.encoding;
        let count = elements.end - elements.start;
        let size = dtype.size();
        let mut bytes = Vec::new();
        let length = count * size as u64;
        bytes
            .try_reserve_exact(length as usize)
            .ok()
            .with_context(|| format!("this machine has no room for {}; split the tensor", Size(length)))?;
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(self.offset + elements.start * size as u64))?;
        check_length((&*file).take(length).read_to_end(&mut bytes)? as u64, length)?;
        drop(file);
        if is_big_endian {
            bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(HostTensor::from_bytes(TensorSpec::new(dtype, [count])?, bytes)?)
    }
}

fn to_row_major<T: telegpu_graph::Element>(column_major: Vec<T>, shape: &[u64]) -> Result<HostTensor> {
    let extents = Vec::from_iter(shape.iter().map(|&extent| extent as usize));
    Ok(HostTensor::from_array(&ArrayD::from_shape_vec(extents.f(), column_major)?)?)
}

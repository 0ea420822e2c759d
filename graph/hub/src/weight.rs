//! A weight that stays in its file, and is read a piece at a time.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use telegpu_graph::{DType, Dims, HostTensor, Quoted, Result, TensorSpec, bf16, f16, refuse};

use crate::files::unreadable;

/// A file that is kept open, so that it reads the same after it was deleted or replaced.
pub struct OpenFile {
    path: PathBuf,
    file: File,
    stamp: (u64, SystemTime),
}

pub struct StoredTensor {
    pub spec: TensorSpec,
    pub file: Arc<OpenFile>,
    pub offset: u64,
}

/// One or more stored tensors, joined along their first axis, and converted to the type that the graph computes in.
pub struct Weight {
    name: String,
    spec: TensorSpec,
    parts: Vec<StoredTensor>,
}

impl OpenFile {
    pub fn new(path: &Path, file: File) -> Result<Self> {
        let stamp = stamp(&file).map_err(|error| unreadable(path, error))?;
        Ok(Self { path: path.to_owned(), file, stamp })
    }

    pub fn bytes(&self) -> u64 {
        self.stamp.0
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = self.file.read_exact_at(&mut bytes, range.start);
        if stamp(&self.file).is_ok_and(|stamp| stamp != self.stamp) {
            refuse!(
                InvalidRequest,
                "{} was written to after the model was read; load the model again",
                self.path.display()
            );
        }
        read.map(|()| bytes).map_err(|error| unreadable(&self.path, error))
    }
}

fn stamp(file: &File) -> std::io::Result<(u64, SystemTime)> {
    let metadata = file.metadata()?;
    Ok((metadata.len(), metadata.modified()?))
}

impl Weight {
    /// There must be at least one part.
    pub(crate) fn new(name: String, dtype: DType, parts: Vec<StoredTensor>) -> Result<Self> {
        let first = parts[0].spec.shape();
        let is_unlike =
            |shape: &&[u64]| shape.is_empty() || shape.contains(&0) || shape.get(1..) != first.get(1..);
        if let Some(shape) = parts.iter().map(|part| part.spec.shape()).find(is_unlike) {
            refuse!(
                ShapeMismatch,
                "the weight {} is {}, which does not fit its layer; download the whole folder again",
                Quoted(&name),
                Dims(shape)
            );
        }
        let mut shape = first.to_vec();
        shape[0] = parts.iter().map(|part| part.spec.shape()[0]).sum();
        Ok(Self { name, spec: TensorSpec::new(dtype, shape)?, parts })
    }

    /// Returns the name of the graph's input that takes this weight.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn spec(&self) -> &TensorSpec {
        &self.spec
    }

    /// Returns a range of the weight's bytes, which must start and end between elements. This blocks.
    pub fn read(&self, bytes: Range<u64>) -> Result<Vec<u8>> {
        let size = self.spec.dtype().size() as u64;
        let wanted = bytes.start / size..bytes.end / size;
        let mut converted = Vec::new();
        let mut first = 0;
        for StoredTensor { spec, file, offset } in &self.parts {
            let [start, end] = [wanted.start, wanted.end].map(|element| {
                offset + element.saturating_sub(first).min(spec.elements()) * spec.dtype().size() as u64
            });
            if start < end {
                converted.append(&mut self.converted(file.read(start..end)?, spec.dtype())?);
            }
            first += spec.elements();
        }
        Ok(converted)
    }

    pub(crate) fn read_whole(&self) -> Result<HostTensor> {
        HostTensor::from_bytes(self.spec.clone(), self.read(0..self.spec.bytes())?)
    }

    /// This goes by whole slices, since `HostTensor::cast` would take minutes for billions of elements.
    fn converted(&self, bytes: Vec<u8>, stored: DType) -> Result<Vec<u8>> {
        /// This and any larger number rounds to infinity.
        const PAST_F16: f32 = 65_520.0;
        if stored == self.spec.dtype() {
            return Ok(bytes);
        }
        let values = match stored {
            DType::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(&bytes).to_f32_vec(),
            DType::BF16 => bytemuck::pod_collect_to_vec::<u8, bf16>(&bytes).to_f32_vec(),
            _ => bytemuck::pod_collect_to_vec(&bytes),
        };
        Ok(match self.spec.dtype() {
            DType::F16 if values.iter().any(|value| value.abs() >= PAST_F16) => refuse!(
                Overflow,
                r#"the weight {} is too large for f16; set precision = "bf16" or "f32" in model.toml"#,
                Quoted(&self.name)
            ),
            DType::F16 => bytemuck::pod_collect_to_vec(&Vec::<f16>::from_f32_slice(&values)),
            DType::BF16 => bytemuck::pod_collect_to_vec(&Vec::<bf16>::from_f32_slice(&values)),
            _ => bytemuck::pod_collect_to_vec(&values),
        })
    }
}

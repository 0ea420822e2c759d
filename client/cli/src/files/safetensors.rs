//! `.safetensors`. Only the header and the named tensor are read.

use std::fs::File;
use std::io::{BufReader, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};
use telegpu_graph::{DType, HostTensor, Quoted, TensorSpec, quoted_list};

use super::read_exactly;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const TYPES: [(Dtype, DType); 10] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::I8, DType::I8),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::BOOL, DType::Bool),
];

pub fn read(mut file: BufReader<File>, name: Option<&str>) -> Result<HostTensor> {
    let mut length = [0; 8];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header is damaged: it claims {length} bytes; copy or save it again"
    );
    let header: Metadata = serde_json::from_slice(&read_exactly(&mut file, length)?)
        .context("its header is damaged; copy or save it again")?;

    let tensors = header.tensors();
    let mut names: Vec<_> = tensors.keys().map(String::as_str).collect();
    names.sort();
    let name = pick(&names, name)?;
    let info = tensors[name];
    let Some(&(_, dtype)) = TYPES.iter().find(|(stored, _)| *stored == info.dtype) else {
        bail!("{} is {}; save it as a float, I8, I32, I64 or BOOL", Quoted(name), info.dtype);
    };
    let spec = TensorSpec::new(dtype, info.shape.iter().map(|&extent| extent as u64).collect::<Vec<_>>())?;
    file.seek_relative(i64::try_from(info.data_offsets.0)?)?;
    let bytes = read_exactly(file, spec.bytes())?;
    Ok(HostTensor::from_bytes(spec, bytes)?)
}

fn pick<'a>(names: &[&'a str], wanted: Option<&'a str>) -> Result<&'a str> {
    match (wanted, names) {
        (Some(name), _) if names.contains(&name) => Ok(name),
        (None, [only]) => Ok(only),
        (None, _) => bail!(
            "it holds {} tensors, so name one, as FILE:NAME. They are {}",
            names.len(),
            quoted_list(names.iter().copied())
        ),
        (Some(name), _) => {
            let shared_prefix = |other: &str| {
                name.bytes().zip(other.bytes()).take_while(|(left, right)| left == right).count()
            };
            let mut nearest = names.to_vec();
            nearest.sort_by_key(|other| std::cmp::Reverse((other.contains(name), shared_prefix(other))));
            bail!("it has no tensor {}; it has {}", Quoted(name), quoted_list(nearest))
        }
    }
}

pub fn write(mut file: impl Write, tensors: &[(&str, &HostTensor)]) -> Result<()> {
    let mut views = Vec::new();
    for &(name, tensor) in tensors {
        ensure!(
            name != "__metadata__",
            "the format keeps the name __metadata__ for itself; rename that output"
        );
        let (stored, _) = TYPES
            .into_iter()
            .find(|&(_, dtype)| dtype == tensor.dtype())
            .context("the format lacks this type")?;
        views.push((
            name,
            TensorView::new(
                stored,
                tensor.shape().iter().map(|&extent| extent as usize).collect(),
                tensor.bytes(),
            )?,
        ));
    }
    Ok(file.write_all(&safetensors::serialize(views, None)?)?)
}

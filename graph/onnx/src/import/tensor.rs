//! A model's tensors, from its own file or from one beside it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use telegpu_graph::{DType, HostTensor, Quoted, Reason, Result, TensorSpec, refuse};

use super::schema::{Entry, TensorProto};

/// These are ONNX's names for its types, in the order of their numbers from 1.
const TYPE_NAMES: &str = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64 COMPLEX64 \
    COMPLEX128 BFLOAT16 FLOAT8E4M3FN FLOAT8E4M3FNUZ FLOAT8E5M2 FLOAT8E5M2FNUZ UINT4 INT4 FLOAT4E2M1 FLOAT8E8M0 UINT2 INT2 \
    FLOAT6E2M3 FLOAT6E3M2";

pub fn dtype(number: i64) -> Result<DType> {
    DType::from_onnx(number).ok_or_else(|| {
        let name = (1..).zip(TYPE_NAMES.split(' ')).find(|&(known, _)| known == number);
        let name = name.map_or_else(|| format!("number {number}"), |(_, name)| name.to_owned());
        let known = DType::ALL.map(DType::name).join(", ");
        Reason::Unsupported
            .error(format!("the type {name} is not supported; export the model with these: {known}"))
    })
}

/// Tied weights may name the same bytes, but a small file must not unfold into any amount of memory.
const READS_OF_A_FILE: u64 = 4;

/// A model's folder, with how many bytes have been read from each of its files.
pub struct Folder<'a> {
    pub path: &'a Path,
    pub read: HashMap<PathBuf, u64>,
}

pub fn read(tensor: TensorProto, folder: &mut Folder) -> Result<HostTensor> {
    let Ok(shape) = tensor.dims.iter().map(|&extent| u64::try_from(extent)).collect::<Result<Vec<_>, _>>()
    else {
        refuse!(InvalidTensor, "its shape {:?} has a negative extent; export the model again", tensor.dims);
    };
    let spec = TensorSpec::new(dtype(tensor.dtype.into())?, shape)?;
    if tensor.is_external {
        let bytes = external(&tensor.external_data, spec.bytes(), folder)?;
        return HostTensor::from_bytes(spec, bytes);
    }
    let bytes: Vec<u8> = match spec.dtype() {
        _ if !tensor.raw_data.is_empty() => return HostTensor::from_bytes(spec, tensor.raw_data),
        DType::F32 => bytemuck::cast_slice(&tensor.f32_data).into(),
        DType::F64 => bytemuck::cast_slice(&tensor.f64_data).into(),
        DType::I64 => bytemuck::cast_slice(&tensor.i64_data).into(),
        DType::U64 => bytemuck::cast_slice(&tensor.u64_data).into(),
        DType::U32 => tensor.u64_data.iter().flat_map(|&number| (number as u32).to_le_bytes()).collect(),
        narrow => tensor
            .i32_data
            .iter()
            .flat_map(|bits| bits.to_le_bytes().into_iter().take(narrow.size()))
            .collect(),
    };
    HostTensor::from_bytes(spec, bytes)
}

fn external(entries: &[Entry], size: u64, folder: &mut Folder) -> Result<Vec<u8>> {
    let entry = |key| entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str());
    let number = |key, default| entry(key).map_or(Ok(default), str::parse::<u64>);
    let (Some(location), Ok(offset), Ok(length)) =
        (entry("location"), number("offset", 0), number("length", size))
    else {
        refuse!(
            InvalidTensor,
            "its external data has no location, or a malformed range; export the model again"
        );
    };
    if length != size {
        refuse!(
            InvalidTensor,
            "its shape takes {size} bytes, but its external data has {length}; export the model again"
        );
    }
    let unreadable = |error: io::Error| {
        Reason::InvalidRequest.error(format!(
            "cannot read its data from {}: {error}; put that file beside the model",
            Quoted(location)
        ))
    };
    let Some(path) = telegpu_graph::file_inside(folder.path, location).map_err(unreadable)? else {
        refuse!(
            InvalidRequest,
            "its data, {}, is not a file inside the model's folder; copy it there, without a link. \
             Hugging Face's cache is made of links: use `hf download REPO --local-dir FOLDER`",
            Quoted(location)
        );
    };
    let mut file = File::open(&path).map_err(unreadable)?;
    let found = file.metadata().map_err(unreadable)?.len();
    if offset.checked_add(size).is_none_or(|end| end > found) {
        refuse!(
            InvalidTensor,
            "{} is cut short: it has {found} bytes, and {size} should start at {offset}; copy it again",
            Quoted(location)
        );
    }
    let total = folder.read.entry(path).or_default();
    *total += size;
    if *total > found.saturating_mul(READS_OF_A_FILE) {
        refuse!(
            LimitExceeded,
            "the weights read {} over {READS_OF_A_FILE} times; let tied weights share one name",
            Quoted(location)
        );
    }
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(offset))
        .and_then(|_| file.take(size).read_to_end(&mut bytes))
        .map_err(unreadable)?;
    Ok(bytes)
}

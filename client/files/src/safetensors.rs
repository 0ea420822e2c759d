//! `.safetensors`. Only the header and the named tensor are read.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::io::{BufReader, Read, Write};

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use telegpu_graph::{DType, HostTensor, Quoted, TensorSpec};

use crate::content::check_length;
use crate::names::pick;
use crate::stored::{Encoding, StoredTensor};

/// This is the format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const LENGTH_BYTES: usize = size_of::<u64>();
const METADATA: &str = "__metadata__";
const DAMAGED: &str = "its header is damaged; copy or save it again";
const TYPES: [(Dtype, DType); 15] = [
    (Dtype::F64, DType::F64),
    (Dtype::F32, DType::F32),
    (Dtype::F16, DType::F16),
    (Dtype::BF16, DType::BF16),
    (Dtype::F8_E4M3, DType::F8E4M3),
    (Dtype::F8_E5M2, DType::F8E5M2),
    (Dtype::I8, DType::I8),
    (Dtype::I16, DType::I16),
    (Dtype::I32, DType::I32),
    (Dtype::I64, DType::I64),
    (Dtype::U8, DType::U8),
    (Dtype::U16, DType::U16),
    (Dtype::U32, DType::U32),
    (Dtype::U64, DType::U64),
    (Dtype::BOOL, DType::Bool),
];

/// A tensor in the header. Its type stays text, since the format gains new ones, and a file that holds one must not
/// keep its other tensors from being read.
#[derive(Deserialize)]
struct Entry {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// Reads the header's entries by name, and skips its metadata.
struct Entries;

impl<'de> Visitor<'de> for Entries {
    type Value = BTreeMap<String, Entry>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("tensors by name")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
        let mut entries = BTreeMap::new();
        while let Some(name) = map.next_key::<String>()? {
            if name == METADATA {
                map.next_value::<IgnoredAny>()?;
            } else if entries.insert(name, map.next_value()?).is_some() {
                return Err(de::Error::custom("a name is given twice"));
            }
        }
        Ok(entries)
    }
}

pub fn starts(start: &[u8]) -> bool {
    matches!(start, [_, _, _, _, 0, 0, 0, 0, b'{', ..])
}

pub fn read(mut file: File, name: Option<&str>) -> Result<StoredTensor> {
    let mut length = [0; LENGTH_BYTES];
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(
        length <= MAX_HEADER_BYTES,
        "its header is damaged: it claims {length} bytes; copy or save it again"
    );
    let data_start = LENGTH_BYTES as u64 + length;
    check_length(file.metadata()?.len(), data_start)?;
    let mut header = serde_json::Deserializer::from_reader(BufReader::new((&file).take(length)));
    let entries = header.deserialize_map(Entries).context(DAMAGED)?;

    // The format leaves no gap between tensors, and lets none overlap.
    let mut ranges = Vec::from_iter(entries.values().map(|entry| entry.data_offsets));
    ranges.sort();
    let data_length = ranges
        .into_iter()
        .try_fold(0, |last_end, [start, end]| (start == last_end && start <= end).then_some(end));
    check_length(file.metadata()?.len() - data_start, data_length.context(DAMAGED)?)?;

    let name = pick(entries.keys().map(String::as_str).collect(), name)?;
    let Entry { dtype, shape, data_offsets: [start, end] } = &entries[name];
    let Some(&(_, dtype)) = TYPES.iter().find(|(stored, _)| stored.to_string() == *dtype) else {
        bail!(
            "{} is {}; save it as a float of 8 bits or more, an integer or BOOL",
            Quoted(name),
            Quoted(dtype)
        );
    };
    let bytes = shape.iter().try_fold(dtype.size() as u64, |bytes, &extent| bytes.checked_mul(extent));
    ensure!(bytes == Some(end - start), DAMAGED);
    let encoding = Encoding { dtype, is_big_endian: false, is_column_major: false };
    Ok(StoredTensor::in_file(file, data_start + start, encoding, shape.clone())?.0)
}

/// Gives the header for tensors whose bytes follow it in this order.
pub fn header(tensors: &[(&str, &TensorSpec)]) -> Result<Vec<u8>> {
    let mut entries = Vec::new();
    let mut end = 0;
    for &(name, spec) in tensors {
        ensure!(name != METADATA, "the format keeps the name __metadata__ for itself; rename that output");
        let (dtype, _) = TYPES
            .into_iter()
            .find(|&(_, dtype)| dtype == spec.dtype())
            .context("the format lacks this type")?;
        let shape = spec.shape().iter().map(|&extent| extent as usize).collect();
        let start = end;
        end += spec.bytes() as usize;
        entries.push((name.to_owned(), TensorInfo { dtype, shape, data_offsets: (start, end) }));
    }
    let mut json = serde_json::to_vec(&Metadata::new(None, entries)?)?;
    json.resize(json.len().next_multiple_of(LENGTH_BYTES), b' ');
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

pub fn write(mut file: impl Write, tensors: &[(&str, &HostTensor)]) -> Result<()> {
    // The widest types go first, so that each tensor is aligned.
    let mut tensors = tensors.to_vec();
    tensors.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().size()));
    file.write_all(&header(&Vec::from_iter(tensors.iter().map(|&(name, tensor)| (name, tensor.spec()))))?)?;
    Ok(tensors.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))?)
}

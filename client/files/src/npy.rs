//! NumPy's `.npy`, and writing `.npz`.

use std::fs::File;
use std::io::{Read, Seek, Write};

use anyhow::{Context, Result, bail, ensure};
use npyz::{AutoSerialize, WriteOptions, WriterBuilder};
use py_literal::Value;
use telegpu_graph::{DType, HostTensor, Quoted, TensorSpec, f16};
use zip::write::SimpleFileOptions;

use crate::content::{check_length, start_of};
use crate::messages::note;
use crate::request::Request;
use crate::stored::{Encoding, StoredTensor};

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// This is NumPy's own limit. A plain array's header has about a hundred bytes.
const MAX_HEADER_BYTES: u32 = 10_000;
const REMEDY: &str = "save it as floats, as with numpy.save(path, array.astype('float32'))";

pub fn read(mut file: File, request: &Request) -> Result<StoredTensor> {
    let start = start_of(&file)?;
    let (preamble, header_bytes) = match *start.get(MAGIC.len()..).unwrap_or_default() {
        [1, _, low, high, ..] => (10, u16::from_le_bytes([low, high]).into()),
        [_, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d])),
        _ => (12, 0),
    };
    let offset = preamble + u64::from(header_bytes);
    check_length(file.metadata()?.len(), offset)?;
    ensure!(header_bytes <= MAX_HEADER_BYTES, "its header is damaged, or describes records; {REMEDY}");
    let mut header = vec![0; offset as usize];
    file.read_exact(&mut header)?;
    let Header { descr, is_column_major, shape } = Header::parse(&header[preamble as usize..])?;
    let dtype = dtype_of(&descr, request.wanted)?;
    let encoding = Encoding { dtype, is_big_endian: descr.starts_with('>'), is_column_major };
    let (tensor, rest) = StoredTensor::in_file(file, offset, encoding, shape)?;
    ensure!(
        rest < tensor.spec.dtype().size() as u64,
        "{rest} more bytes follow its first array; save one array to a file, or several with numpy.savez"
    );
    Ok(tensor)
}

struct Header {
    descr: String,
    is_column_major: bool,
    shape: Vec<u64>,
}

impl Header {
    fn parse(bytes: &[u8]) -> Result<Self> {
        // Python 2 wrote long integers as 1L, and some strings as u'descr'.
        let text = String::from_utf8_lossy(bytes).replace('L', "").replace("u'", "'");
        // A plain array has one dictionary and one tuple. The parser's time would double with each further level.
        ensure!(
            text.matches(['{', '(', '[']).count() <= 2,
            "it holds records, or its header is damaged; {REMEDY}"
        );
        let header = text.trim().parse().ok().and_then(|header| Self::from_dictionary(&header));
        header.context("its header is damaged; copy or save it again")
    }

    fn from_dictionary(header: &Value) -> Option<Self> {
        let get = |name: &str| {
            let mut entries = header.as_dict()?.iter();
            entries.find(|(key, _)| key.as_string().is_some_and(|key| key == name)).map(|(_, value)| value)
        };
        let extents = get("shape")?.as_tuple().or(get("shape")?.as_list())?.iter();
        Some(Self {
            descr: get("descr")?.as_string()?.clone(),
            is_column_major: get("fortran_order")?.as_boolean()?,
            shape: extents.map(|extent| extent.as_integer()?.try_into().ok()).collect::<Option<_>>()?,
        })
    }
}

/// NumPy reads a type without `<` or `>` in the machine's byte order, which is little-endian wherever this runs.
fn dtype_of(descr: &str, wanted: Option<DType>) -> Result<DType> {
    Ok(match descr.strip_prefix(['<', '>', '=', '|']).unwrap_or(descr) {
        "b1" | "?" | "bool" => DType::Bool,
        "i1" | "int8" => DType::I8,
        "i2" | "int16" => DType::I16,
        "i4" | "int32" => DType::I32,
        "i8" | "int64" => DType::I64,
        "u1" | "uint8" => DType::U8,
        "u2" | "uint16" => DType::U16,
        "u4" | "uint32" => DType::U32,
        "u8" | "uint64" => DType::U64,
        "f8" | "d" | "float64" => DType::F64,
        "f4" | "f" | "float32" => DType::F32,
        "f2" | "e" | "float16" => DType::F16,
        // ml_dtypes saves e5m2, and nothing else, as a float of one byte.
        "f1" => DType::F8E5M2,
        raw @ ("V1" | "V2") => {
            let dtype = if raw == "V1" { DType::F8E4M3 } else { DType::BF16 };
            ensure!(
                wanted == Some(dtype),
                "its values have no type, which is how NumPy saves {dtype}; if they are that, pass --dtype {dtype} to gemm, declare a graph's input so, or save them as f32"
            );
            dtype
        }
        "O" | "O4" | "O8" => bail!("it holds Python objects; {REMEDY}"),
        _ => bail!("its type is {}; {REMEDY}", Quoted(descr)),
    })
}

/// Gives what goes before the values, or `None` for a type that NumPy lacks.
pub fn header(spec: &TensorSpec) -> Option<Vec<u8>> {
    let header_of = match spec.dtype() {
        DType::F64 => typed_header::<f64>,
        DType::F32 => typed_header::<f32>,
        DType::F16 => typed_header::<f16>,
        DType::I8 => typed_header::<i8>,
        DType::I32 => typed_header::<i32>,
        DType::I64 => typed_header::<i64>,
        DType::I16 => typed_header::<i16>,
        DType::U8 => typed_header::<u8>,
        DType::U16 => typed_header::<u16>,
        DType::U32 => typed_header::<u32>,
        DType::U64 => typed_header::<u64>,
        DType::Bool => typed_header::<bool>,
        _ => return None,
    };
    Some(header_of(spec.shape()))
}

/// The library's writer is dropped after the header, since it would take the values one at a time.
fn typed_header<T: AutoSerialize>(shape: &[u64]) -> Vec<u8> {
    let mut header = Vec::new();
    let options = WriteOptions::<T>::new().default_dtype().shape(shape);
    options.writer(&mut header).begin_nd().expect("writing to memory cannot fail");
    header
}

pub fn write(mut file: impl Write, tensor: &HostTensor) -> Result<()> {
    let Some(header) = header(tensor.spec()) else {
        note(format_args!(
            "NumPy has no {}, so the same values are saved as f32; a .safetensors file keeps the type",
            tensor.dtype()
        ));
        return write(file, &tensor.cast(DType::F32)?);
    };
    file.write_all(&header)?;
    Ok(file.write_all(tensor.bytes())?)
}

pub fn write_archive(file: impl Write + Seek, tensors: &[(&str, &HostTensor)]) -> Result<()> {
    let mut archive = zip::ZipWriter::new(file);
    let options =
        SimpleFileOptions::default().compression_method(zip::CompressionMethod::Stored).large_file(true);
    for (name, tensor) in tensors {
        archive.start_file(format!("{name}.npy"), options)?;
        write(&mut archive, tensor)?;
    }
    archive.finish().map(drop).context("cannot finish the archive")
}

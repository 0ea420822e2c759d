//! NumPy's `.npy`, and writing `.npz`.

use std::fs::File;
use std::io::{Read, Seek, Write};

use anyhow::{Context, Result, bail, ensure};
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use telegpu_graph::{DType, HostTensor, TensorSpec};
use zip::write::SimpleFileOptions;

use super::stored::{Element, Encoding};
use super::{Request, Stored, check_length, start_of};
use crate::note;

pub const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy's own limit. A plain array's header has about a hundred.
const MAX_HEADER_BYTES: u32 = 10_000;
const REMEDY: &str = "save it as floats, as with numpy.save(path, array.astype('float32'))";

pub fn read(mut file: File, request: &Request) -> Result<Stored> {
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
    // ml_dtypes saves e5m2, and nothing else, as a float of one byte, which NumPy itself cannot read back.
    let e5m2 = header.windows(3).position(|text| text == b"f1'");
    if let Some(at) = e5m2 {
        header[at] = b'V';
    }
    let header = NpyHeader::from_reader(&header[..]).map_err(|error| {
        anyhow::anyhow!("its header is damaged, or describes Python objects ({error}); {REMEDY}")
    })?;
    let npyz::DType::Plain(stored) = header.dtype() else { bail!("it holds records; {REMEDY}") };
    let element = match (stored.type_char(), stored.size_field() as usize, request.wanted) {
        (TypeChar::Bool, 1, _) => Element::Native(DType::Bool),
        (TypeChar::Int, 1, _) => Element::Native(DType::I8),
        (TypeChar::Int, 2, _) => Element::I16,
        (TypeChar::Int, 4, _) => Element::Native(DType::I32),
        (TypeChar::Int, 8, _) => Element::Native(DType::I64),
        (TypeChar::Uint, size @ (1 | 2 | 4 | 8), _) => Element::Unsigned(size),
        (TypeChar::Float, 8, _) => Element::Native(DType::F64),
        (TypeChar::Float, 4, _) => Element::Native(DType::F32),
        (TypeChar::Float, 2, _) => Element::Native(DType::F16),
        (TypeChar::RawData, 1, _) if e5m2.is_some() => Element::Native(DType::F8E5M2),
        (TypeChar::RawData, size, Some(dtype @ (DType::BF16 | DType::F8E4M3))) if size == dtype.size() => {
            Element::Native(dtype)
        }
        (TypeChar::RawData, size @ (1 | 2), _) => {
            let dtype = if size == 1 { DType::F8E4M3 } else { DType::BF16 };
            bail!(
                "its values have no type, which is how NumPy saves {dtype}; if they are that, pass --dtype {dtype} to gemm, declare a graph's input so, or save them as f32"
            )
        }
        _ => bail!("its type is {stored}; {REMEDY}"),
    };
    let encoding = Encoding {
        element,
        is_big_endian: stored.endianness() == Endianness::Big,
        is_column_major: header.order() == Order::Fortran,
    };
    let (tensor, rest) = Stored::in_file(file, offset, encoding, header.shape().to_vec())?;
    if rest > 0 {
        request.note(format_args!("left out {rest} bytes that follow its first array"));
    }
    Ok(tensor)
}

/// `None` for the types that NumPy lacks.
pub fn header(spec: &TensorSpec) -> Option<Vec<u8>> {
    const ALIGNMENT: usize = 64;
    const VERSION: [u8; 2] = [1, 0];
    let kind = match spec.dtype() {
        DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => return None,
        DType::F64 | DType::F32 | DType::F16 => 'f',
        DType::I8 | DType::I32 | DType::I64 => 'i',
        DType::Bool => 'b',
    };
    let extents: String = spec.shape().iter().map(|extent| format!("{extent},")).collect();
    let header = format!(
        "{{'descr': '<{kind}{}', 'fortran_order': False, 'shape': ({extents})}}",
        spec.dtype().size()
    );
    let preamble = MAGIC.len() + VERSION.len() + size_of::<u16>();
    let width = (preamble + header.len() + 1).next_multiple_of(ALIGNMENT) - preamble - 1;
    let header = format!("{header:width$}\n");
    Some([MAGIC, &VERSION, &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat())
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

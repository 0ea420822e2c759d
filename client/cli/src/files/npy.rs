//! NumPy's `.npy` and `.npz`.

use std::io::{Read, Seek, Write};

use anyhow::{Context, Result, bail};
use npyz::{Endianness, NpyHeader, Order, TypeChar};
use telegpu_graph::{DType, HostTensor, Scalar, TensorSpec};
use zip::write::SimpleFileOptions;

use super::read_exactly;
use crate::note;

pub const MAGIC: &[u8] = b"\x93NUMPY";

pub fn read(mut file: impl Read, wanted: Option<DType>) -> Result<HostTensor> {
    const REMEDY: &str = "save it as floats, as with numpy.save(path, array.astype('float32'))";
    let header = NpyHeader::from_reader(&mut file).map_err(|error| {
        anyhow::anyhow!("its header is damaged, or describes Python objects ({error}); {REMEDY}")
    })?;
    let npyz::DType::Plain(stored) = header.dtype() else { bail!("it holds records; {REMEDY}") };
    let (kind, size) = (stored.type_char(), stored.size_field() as usize);
    let dtype = match (kind, size) {
        (TypeChar::Bool, 1) => DType::Bool,
        (TypeChar::Int, 1) => DType::I8,
        (TypeChar::Int, 2 | 4) | (TypeChar::Uint, 1 | 2) => DType::I32,
        (TypeChar::Int, 8) | (TypeChar::Uint, 4 | 8) => DType::I64,
        (TypeChar::Float, 8) => DType::F64,
        (TypeChar::Float, 4) => DType::F32,
        (TypeChar::Float, 2) => DType::F16,
        (TypeChar::RawData, 2) if wanted == Some(DType::BF16) => DType::BF16,
        (TypeChar::RawData, 2) => {
            bail!("its 2-byte values have no type, which is how NumPy saves bf16; if so, pass --dtype bf16")
        }
        _ => bail!("its type is {stored}; {REMEDY}"),
    };
    let spec = TensorSpec::new(dtype, header.shape())?;
    let mut bytes = read_exactly(file, spec.elements() * size as u64)?;
    if stored.endianness() == Endianness::Big {
        bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
    }
    if header.order() == Order::Fortran {
        bytes = to_row_major(&bytes, spec.shape(), size);
    }
    if size == dtype.size() && kind != TypeChar::Uint {
        return Ok(HostTensor::from_bytes(spec, bytes)?);
    }
    let values =
        bytes.chunks_exact(size).map(|integer| widen(integer, kind == TypeChar::Int).map(Scalar::Int));
    let values = values
        .collect::<Option<Vec<_>>>()
        .with_context(|| format!("it holds a number past i64's range; {REMEDY}"))?;
    Ok(HostTensor::from_scalars(&spec, values)?)
}

fn widen(little_endian: &[u8], is_signed: bool) -> Option<i64> {
    let is_negative = is_signed && little_endian.last().is_some_and(|&top| top >= 0x80);
    let mut wide = [if is_negative { 0xFF } else { 0 }; 16];
    wide[..little_endian.len()].copy_from_slice(little_endian);
    i128::from_le_bytes(wide).try_into().ok()
}

fn to_row_major(column_major: &[u8], shape: &[u64], size: usize) -> Vec<u8> {
    let mut row_major = Vec::with_capacity(column_major.len());
    for index in 0..(column_major.len() / size) as u64 {
        // The digits of the index, read backwards.
        let (_, source) = shape
            .iter()
            .rev()
            .fold((index, 0), |(rest, source), extent| (rest / extent, source * extent + rest % extent));
        row_major.extend_from_slice(&column_major[source as usize * size..][..size]);
    }
    row_major
}

pub fn write(mut file: impl Write, tensor: &HostTensor) -> Result<()> {
    const ALIGNMENT: usize = 64;
    const VERSION: [u8; 2] = [1, 0];
    let dtype = tensor.dtype();
    if dtype == DType::BF16 || dtype.is_fp8() {
        note(format_args!(
            "NumPy has no {dtype}, so the same values are saved as f32; a .safetensors file keeps the type"
        ));
        return write(file, &tensor.cast(DType::F32)?);
    }
    let extents: String = tensor.shape().iter().map(|extent| format!("{extent},")).collect();
    let kind = if dtype.is_float() {
        'f'
    } else if dtype.is_integer() {
        'i'
    } else {
        'b'
    };
    let header =
        format!("{{'descr': '<{kind}{}', 'fortran_order': False, 'shape': ({extents})}}", dtype.size());
    let preamble = MAGIC.len() + VERSION.len() + size_of::<u16>();
    let width = (preamble + header.len() + 1).next_multiple_of(ALIGNMENT) - preamble - 1;
    let header = format!("{header:width$}\n");
    file.write_all(&[MAGIC, &VERSION, &(header.len() as u16).to_le_bytes(), header.as_bytes()].concat())?;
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

//! Tensors as text that `numpy.loadtxt` reads: a row to a line, and a blank line between matrices.

use std::io::{self, Write};

use telegpu_graph::{DType, HostTensor, Quoted, Scalar};

/// More than this would only scroll past.
const SHOWN_ON_A_TERMINAL: u64 = 2000;

pub fn write(mut out: impl Write, tensors: &[(&str, &HostTensor)], is_terminal: bool) -> io::Result<()> {
    for (name, tensor) in tensors {
        if tensors.len() > 1 || tensor.shape().len() > 2 {
            writeln!(out, "# {}: {}", Quoted(name), tensor.spec())?;
        }
        if is_terminal && tensor.spec().elements() > SHOWN_ON_A_TERMINAL {
            writeln!(out, "# {} is too much to show; save it with -o, or redirect stdout", tensor.spec())?;
        } else {
            write_values(&mut out, tensor)?;
        }
    }
    out.flush()
}

fn write_values(out: &mut impl Write, tensor: &HostTensor) -> io::Result<()> {
    let extents = || tensor.shape().iter().rev();
    let (row, matrix): (u64, u64) = (extents().take(1).product(), extents().take(2).product());
    for (count, value) in (1..).zip(tensor.scalars()) {
        // The fewest digits that give the same value back.
        match value {
            Scalar::Int(value) => write!(out, "{value}")?,
            Scalar::Float(value) if tensor.dtype() == DType::F64 => write!(out, "{value:?}")?,
            Scalar::Float(value) => write!(out, "{:?}", value as f32)?,
        }
        let ends_inner_matrix = count % matrix == 0 && count < tensor.spec().elements();
        out.write_all(if ends_inner_matrix {
            b"\n\n"
        } else if count % row == 0 {
            b"\n"
        } else {
            b" "
        })?;
    }
    Ok(())
}

//! Tensors as text: a row to a line, and a blank line between matrices.

use std::fmt;
use std::io::{self, Write};

use telegpu_graph::{DType, HostTensor, Quoted, Scalar, TensorSpec};

use crate::messages::note;

/// A preview shows all of a tensor up to this many values, and else this many rows and columns at each edge.
const PREVIEWED_WHOLE: u64 = 1000;
const EDGE: u64 = 3;

/// Prints a value with digits that give it back exactly, also to a reader that parses them as f64.
pub struct Exact(pub Scalar);

impl fmt::Display for Exact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Scalar::Int(value) => write!(f, "{value}"),
            Scalar::Unsigned(value) => write!(f, "{value}"),
            Scalar::Float(value) => write!(f, "{value:?}"),
        }
    }
}

/// Gives a tensor's rows and columns. A vector is a column, as `numpy.savetxt` has it.
pub fn as_matrix(spec: &TensorSpec) -> [u64; 2] {
    match spec.shape() {
        [outer @ .., columns] if !outer.is_empty() => [outer.iter().product(), *columns],
        _ => [spec.elements(), 1],
    }
}

pub fn write(mut out: impl Write, tensors: &[(&str, &HostTensor)], delimiter: char) -> io::Result<()> {
    for (name, tensor) in tensors {
        if tensors.len() > 1 || tensor.shape().len() > 2 {
            writeln!(out, "# {}: {}", Quoted(name), tensor.spec())?;
        }
        let [_, columns] = as_matrix(tensor.spec());
        let matrix: u64 = tensor.shape().iter().rev().take(2).product();
        for (count, value) in (1..).zip(tensor.scalars()) {
            write!(out, "{}{}", Exact(value), if count % columns == 0 { '\n' } else { delimiter })?;
            if count % matrix == 0 && count < tensor.spec().elements() {
                writeln!(out)?;
            }
        }
    }
    Ok(())
}

pub fn preview(mut out: impl Write, tensors: &[(&str, &HostTensor)]) -> io::Result<()> {
    for (name, tensor) in tensors {
        let spec = tensor.spec();
        let is_whole = tensor.spec().elements() <= PREVIEWED_WHOLE;
        if tensors.len() > 1 || spec.shape().len() > 2 || !is_whole {
            writeln!(out, "# {}: {spec}", Quoted(name))?;
        }
        let columns = spec.shape().last().copied().unwrap_or(1).max(1);
        let matrix_rows = spec.shape().iter().rev().nth(1).copied().unwrap_or(1);
        // `None` stands for what is left out.
        let shown = |count: u64| match is_whole || count <= 2 * EDGE {
            true => Vec::from_iter((0..count).map(Some)),
            false => (0..EDGE).map(Some).chain([None]).chain((count - EDGE..count).map(Some)).collect(),
        };
        for row in shown(spec.elements() / columns) {
            let cell = |column: Option<u64>| match row
                .zip(column)
                .map(|(row, column)| tensor.at(row * columns + column))
            {
                None => "...".to_owned(),
                // A narrow float is shown with the fewest digits that tell it from its neighbours.
                Some(Scalar::Float(value)) if spec.dtype() != DType::F64 => format!("{:?}", value as f32),
                Some(value) => Exact(value).to_string(),
            };
            if is_whole && row.is_some_and(|row| row > 0 && row % matrix_rows == 0) {
                writeln!(out)?;
            }
            writeln!(out, "{}", Vec::from_iter(shown(columns).into_iter().map(cell)).join(" "))?;
        }
        if !is_whole {
            note("this is a preview; -o FILE saves all values, and -o - prints them");
        }
    }
    Ok(())
}

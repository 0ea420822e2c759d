//! Matrix Market: dense or sparse on the way in, and dense on the way out.

use std::io::{self, Write};
use std::ops::Neg;

use anyhow::{Context, Result, bail, ensure};
use telegpu_graph::{Element, HostTensor, Quoted};

use super::archive::check_unpacked;
use super::table::float;
use super::text::{Exact, as_matrix};

const BANNER: &str = "%%MatrixMarket";

#[derive(Clone, Copy, PartialEq)]
enum Symmetry {
    General,
    Mirrored,
    Skew,
}

struct Layout {
    is_sparse: bool,
    is_pattern: bool,
    symmetry: Symmetry,
    limit: u64,
}

pub fn starts(text: &str) -> bool {
    text.trim_start()
        .trim_start_matches('%')
        .trim_start()
        .get(..BANNER.len() - 2)
        .is_some_and(|start| start.eq_ignore_ascii_case(&BANNER[2..]))
}

pub fn read(text: &str, limit: u64) -> Result<HostTensor> {
    let banner = text.trim_start().lines().next().unwrap_or_default().to_ascii_lowercase();
    let [_, "matrix", format @ ("array" | "coordinate"), field, symmetry] =
        Vec::from_iter(banner.trim_start_matches('%').split_whitespace())[..]
    else {
        bail!(
            "its first line must be like \"{BANNER} matrix coordinate real general\", or with array for coordinate"
        );
    };
    let symmetry = match symmetry {
        "general" => Symmetry::General,
        "symmetric" | "hermitian" => Symmetry::Mirrored,
        "skew-symmetric" => Symmetry::Skew,
        other => bail!("{} is no symmetry; write general, symmetric or skew-symmetric", Quoted(other)),
    };
    let layout =
        Layout { is_sparse: format == "coordinate", is_pattern: field == "pattern", symmetry, limit };
    match field {
        "real" | "double" => layout.read(text, float, |sum, value| Some(sum + value)),
        "pattern" if layout.is_sparse => layout.read(text, float, |sum, value| Some(sum + value)),
        // i64::MIN has no negative, which a skew matrix needs.
        "integer" | "unsigned-integer" => {
            layout.read(text, |word| word.parse().ok().filter(|&value| value != i64::MIN), i64::checked_add)
        }
        other => bail!("a {format} of {} values is not supported; save real or integer ones", Quoted(other)),
    }
}

impl Layout {
    fn read<T: Element + Neg<Output = T> + PartialEq>(
        &self,
        text: &str,
        parse: fn(&str) -> Option<T>,
        add: fn(T, T) -> Option<T>,
    ) -> Result<HostTensor> {
        let mut lines = (1..)
            .zip(text.lines().map(str::trim))
            .filter(|(_, line)| !line.is_empty() && !line.starts_with('%'));
        let (number, sizes): (u64, _) =
            lines.next().context("the file is cut short before its sizes; copy or save it again")?;
        let sizes: Option<Vec<u64>> = sizes.split_whitespace().map(|size| size.parse().ok()).collect();
        let (rows, columns, declared) = match (sizes.as_deref(), self.is_sparse) {
            (Some(&[rows, columns, entries]), true) => (rows, columns, Some(entries)),
            (Some(&[rows, columns]), false) => (rows, columns, None),
            _ => bail!(
                "line {number} must give the rows, the columns and, for coordinates, the number of entries"
            ),
        };
        ensure!(
            self.symmetry == Symmetry::General || rows == columns,
            "a {rows}×{columns} matrix cannot be symmetric; correct line 1 or line {number}"
        );
        let elements = rows.saturating_mul(columns);
        let entries = declared.unwrap_or(match self.symmetry {
            Symmetry::General => elements,
            Symmetry::Mirrored => elements.saturating_add(rows) / 2,
            Symmetry::Skew => (elements - rows) / 2,
        });
        let found = lines.clone().count() as u64;
        ensure!(
            found == entries,
            "line {number} promises {entries} entries, and {found} lines follow; the file is cut short or damaged"
        );
        if self.is_sparse {
            check_unpacked(elements.saturating_mul(size_of::<T>() as u64), self.limit)?;
        }

        let mut dense_order = (0..columns).flat_map(|column| {
            match self.symmetry {
                Symmetry::General => 0..rows,
                Symmetry::Mirrored => column..rows,
                Symmetry::Skew => column + 1..rows,
            }
            .map(move |row| (row, column))
        });
        let (mut values, mut triangles) = (vec![T::zeroed(); elements as usize], [false; 2]);
        for (number, line) in lines {
            let mut words = line.split_whitespace();
            let mut position =
                |extent| words.next()?.parse::<u64>().ok()?.checked_sub(1).filter(|&at| at < extent);
            let place =
                if self.is_sparse { position(rows).zip(position(columns)) } else { dense_order.next() };
            let (row, column) = place.with_context(|| {
                format!(
                    "line {number} must start with a row from 1 to {rows} and a column from 1 to {columns}"
                )
            })?;
            let value = if self.is_pattern { Some(T::from_i64(1)) } else { words.next().and_then(parse) };
            let value = value.filter(|_| words.next().is_none()).with_context(|| {
                format!("line {number}, {}, is not one entry of the kind that line 1 names", Quoted(line))
            })?;

            // Repeated coordinates add up, as in SciPy.
            let mut put = |row: u64, column: u64, value| {
                let slot = &mut values[(row * columns + column) as usize];
                let sum = if *slot == T::zeroed() { Some(value) } else { add(*slot, value) };
                sum.map(|sum| *slot = sum).with_context(|| {
                    format!("the sum at line {number} is too large; save the matrix as real")
                })
            };
            put(row, column, value)?;
            if self.symmetry != Symmetry::General && row != column {
                put(column, row, if self.symmetry == Symmetry::Skew { -value } else { value })?;
                triangles[usize::from(row < column)] = true;
            }
            ensure!(
                triangles != [true; 2],
                "by line {number} both triangles have entries; list one, or call the matrix general"
            );
            ensure!(
                self.symmetry != Symmetry::Skew || row != column || value == T::zeroed(),
                "line {number} is on the diagonal, which in a skew-symmetric matrix is zero"
            );
        }
        Ok(HostTensor::new([rows, columns], values)?)
    }
}

pub fn write(mut file: impl Write, tensor: &HostTensor) -> io::Result<()> {
    let [rows, columns] = as_matrix(tensor.spec());
    let field = if tensor.dtype().is_float() { "real" } else { "integer" };
    writeln!(file, "{BANNER} matrix array {field} general\n{rows} {columns}")?;
    let mut column_major = (0..tensor.spec().elements()).map(|at| tensor.at(at % rows * columns + at / rows));
    column_major.try_for_each(|value| writeln!(file, "{}", Exact(value)))
}

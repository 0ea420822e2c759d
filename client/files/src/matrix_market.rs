//! Matrix Market: dense or sparse on the way in, and dense on the way out.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Neg;

use anyhow::{Context, Result, bail, ensure};
use telegpu_graph::{Element, HostTensor, Quoted};

use crate::archive::check_unpacked;
use crate::lines::{Line, Lines};
use crate::table::float;
use crate::text::{Exact, as_matrix};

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

pub fn starts(file: &File) -> Result<bool> {
    let name = BANNER.trim_start_matches('%').to_ascii_lowercase();
    Ok(banner(file)?.trim_start_matches('%').trim_start().starts_with(&name))
}

/// Gives the start of the first line that is not blank, in lower case.
fn banner(file: &File) -> Result<String> {
    const LONGEST: usize = 200;
    let first = filled_lines(file)?.next().transpose()?;
    Ok(first
        .map(|line| line.text.trim().chars().take(LONGEST).collect::<String>())
        .unwrap_or_default()
        .to_ascii_lowercase())
}

fn filled_lines(file: &File) -> Result<impl Iterator<Item = Result<Line>>> {
    Ok(Lines::of(file)?.filter(|line| !line.as_ref().is_ok_and(|line| line.text.trim().is_empty())))
}

/// Yields the line of sizes, and then the entries.
fn data_lines(file: &File) -> Result<impl Iterator<Item = Result<Line>>> {
    Ok(filled_lines(file)?
        .filter(|line| !line.as_ref().is_ok_and(|line| line.text.trim_start().starts_with('%'))))
}

pub fn read(file: &File, limit: u64) -> Result<HostTensor> {
    let banner = banner(file)?;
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
        "real" | "double" => layout.read(file, float, |sum, value| Some(sum + value)),
        "pattern" if layout.is_sparse => layout.read(file, float, |sum, value| Some(sum + value)),
        // i64::MIN has no negative, which a skew matrix needs.
        "integer" | "unsigned-integer" => {
            layout.read(file, |word| word.parse().ok().filter(|&value| value != i64::MIN), i64::checked_add)
        }
        other => bail!("a {format} of {} values is not supported; save real or integer ones", Quoted(other)),
    }
}

impl Layout {
    fn read<T: Element + Neg<Output = T> + PartialEq>(
        &self,
        file: &File,
        parse: fn(&str) -> Option<T>,
        add: fn(T, T) -> Option<T>,
    ) -> Result<HostTensor> {
        let mut lines = data_lines(file)?;
        let Line { number, text } =
            lines.next().context("the file is cut short before its sizes; copy or save it again")??;
        let sizes: Option<Vec<u64>> = text.split_whitespace().take(4).map(|size| size.parse().ok()).collect();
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
        // The entries are counted first, so that a false promise costs no memory.
        let found = lines.try_fold(0, |count: u64, line| line.map(|_| count + 1))?;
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
        // An ordinary allocation would abort the program if it failed.
        let mut values = bytemuck::try_zeroed_vec::<T>(elements as usize).ok().with_context(|| {
            format!("this machine has no room for a dense {rows}×{columns} matrix; split it")
        })?;
        let mut triangles = [false; 2];
        for line in data_lines(file)?.skip(1) {
            let Line { number, text } = line?;
            let mut words = text.split_whitespace();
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
                format!("line {number}, {}, is not one entry of the kind that line 1 names", Quoted(&text))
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

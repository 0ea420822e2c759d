//! CSV, TSV and text matrices, as programs and spreadsheets save them.

mod cell;
mod frame;
mod lines;

use anyhow::{Result, anyhow, bail, ensure};
use telegpu_graph::{DType, HostTensor, Quoted};

pub use cell::float;

use super::Request;
use super::hints::{Decimal, Delimiter, for_file};
use frame::Frame;
use lines::{Cells, is_comment};

/// Rows are cut into cells again at each look, so that memory stays near the size of the text.
struct Table<'a> {
    /// Those that are neither blank nor comments.
    rows: Vec<Row<'a>>,
    delimiter: Delimiter,
    request: &'a Request<'a>,
}

#[derive(Clone, Copy)]
struct Row<'a> {
    /// As an editor or a spreadsheet counts.
    number: usize,
    text: &'a str,
}

pub fn read(text: &str, request: &Request) -> Result<HostTensor> {
    let all = || (1..).zip(text.lines()).map(|(number, text)| Row { number, text });
    let declared = text.lines().next().and_then(Delimiter::declared_in);
    let mut rows = Vec::from_iter(
        all().skip(declared.iter().len()).filter(|row| !row.text.trim().is_empty() && !is_comment(row.text)),
    );
    if let Some(Row { number, text }) = all().find(|row| is_comment(row.text)) {
        request.note(format_args!("left out comments, from row {number}, {}", Quoted(text)));
    }
    let (given, decimal) = (
        for_file(&request.hints.delimiter, request.path).or(declared),
        for_file(&request.hints.decimal, request.path),
    );
    let delimiter = given.unwrap_or_else(|| Delimiter::of(rows.iter().map(|row| row.text), decimal));
    // pandas writes a lone missing value as "".
    rows.retain(|row| !delimiter.split(row.text).is_empty() || row.text == "\"\"");
    ensure!(!rows.is_empty(), "it holds no numbers; save it again");
    if let Some(row) = rows.iter().find(|row| delimiter.split(row.text).is_empty()) {
        bail!("row {}, column 1 is empty; write a number or NaN there", row.number);
    }

    let table = Table { rows, delimiter, request };
    let frame = table.frame()?;
    if given.is_none() && decimal.is_none() && delimiter == Delimiter::Comma {
        table.doubt_commas(&frame)?;
    }
    let body = &table.rows[frame.first_row..];
    if let Some(gap) = body.windows(2).find(|pair| pair[1].number > pair[0].number + 1) {
        request.note(format_args!("left out rows without values, from row {}", gap[0].number + 1));
    }
    let decimal = decimal.map_or_else(|| table.decimal(&frame), Ok)?;
    // f64 would round integers past 2⁵³.
    let integers = (request.wanted == Some(DType::I64))
        .then(|| table.values(&frame, |cell| cell.parse::<i64>().ok()).ok())
        .flatten();
    integers.map_or_else(|| table.values(&frame, |cell| cell::number(cell, decimal)), Ok)
}

impl<'a> Table<'a> {
    fn cells(&self, row: usize) -> Cells<'a> {
        self.delimiter.split(self.rows[row].text)
    }

    fn cells_from(&self, first_row: usize) -> impl Iterator<Item = Cells<'a>> {
        (first_row..self.rows.len()).map(|row| self.cells(row))
    }

    /// Each value's cell, with its row's number and its column's.
    fn body(&self, frame: &Frame) -> impl Iterator<Item = (usize, usize, Option<&'a str>)> {
        let columns = frame.first_column..frame.end_column;
        let rows = self.rows[frame.first_row..].iter().zip(self.cells_from(frame.first_row));
        rows.flat_map(move |(row, cells)| {
            columns.clone().map(move |column| (row.number, column + 1, cells.get(column).copied()))
        })
    }

    fn flag(&self, name: &str, value: &str) -> String {
        format!("--{name}={}={value}", self.request.path)
    }

    fn choice(&self, name: &str, one: &str, other: &str) -> String {
        format!("{} or {}", self.flag(name, one), self.flag(name, other))
    }

    /// Commas between plain digits may be decimal marks, or part thousands.
    fn doubt_commas(&self, frame: &Frame) -> Result<()> {
        let has_leading_zero = |cell: &str| matches!(cell.as_bytes(), [b'0', b'0'..=b'9', ..]);
        let mut later_cells = self
            .body(frame)
            .map_while(|(row, column, cell)| Some((row, column, cell?)))
            .filter(|(_, column, _)| *column > frame.first_column + 1);
        let remedy = || {
            format!(
                "{}, or {} if they part columns",
                self.flag("decimal", "comma"),
                self.flag("delimiter", "comma")
            )
        };
        if let Some((row, column, cell)) = later_cells.find(|(.., cell)| has_leading_zero(cell)) {
            bail!(
                "row {row}, column {column} is {}, so some commas may lie inside numbers; save it with semicolons, or pass {}",
                Quoted(cell),
                remedy()
            );
        }
        let is_split_number = |row: &Row| {
            row.text.trim().split_once(',').is_some_and(|(whole, fraction)| {
                whole.parse::<i64>().is_ok() && fraction.bytes().all(|digit| digit.is_ascii_digit())
            })
        };
        let is_whole = |row: &Row| row.text.trim().parse::<i64>().is_ok();
        let rows = &self.rows[frame.first_row..];
        if rows.iter().all(|row| is_split_number(row) || is_whole(row)) && frame.end_column == 2 {
            if let Some(Row { number, .. }) = rows.iter().find(|row| is_whole(row)) {
                bail!(
                    "row {number}, column 2 is empty; fill it, or for one column with decimal commas pass {}",
                    self.flag("decimal", "comma")
                );
            }
            let header_cells = frame.first_row.checked_sub(1).map(|row| self.cells(row).len());
            ensure!(
                header_cells != Some(1),
                "its header names one column, so its commas may be decimal marks; pass {}",
                remedy()
            );
            if header_cells.is_none() {
                self.request.note(format_args!(
                    "read as two columns; for one with decimal commas, pass {}",
                    self.flag("decimal", "comma")
                ));
            }
        }
        Ok(())
    }

    /// From the cells that are a number with only one of the marks.
    fn decimal(&self, frame: &Frame) -> Result<Decimal> {
        let (mut point, mut comma, mut either) = (None, None, None);
        // Rows that are too short are named later, and could be very many cells.
        for (row, column, cell) in
            self.body(frame).map_while(|(row, column, cell)| Some((row, column, cell?)))
        {
            if !cell.contains(',') && (point.is_some() || !cell.contains('.')) {
                continue;
            }
            let first = match [Decimal::Point, Decimal::Comma].map(|mark| cell::number(cell, mark).is_some())
            {
                [true, false] => &mut point,
                [false, true] => &mut comma,
                // Only with semicolons is a point likely to part thousands.
                [true, true]
                    if cell.contains(',') || self.delimiter == Delimiter::Semicolon || comma.is_some() =>
                {
                    &mut either
                }
                _ => continue,
            };
            first.get_or_insert_with(|| format!("{} in row {row}, column {column}", Quoted(cell)));
        }
        match (point, comma, either) {
            (Some(point), Some(comma), _) => {
                bail!("{point} has a decimal point, and {comma} a decimal comma; use one of them throughout")
            }
            (None, None, Some(either)) => bail!(
                "{either} could have a decimal mark or a mark of thousands; pass {}",
                self.choice("decimal", "point", "comma")
            ),
            (None, Some(_), _) => Ok(Decimal::Comma),
            _ => Ok(Decimal::Point),
        }
    }

    fn values<T: telegpu_graph::Element>(
        &self,
        frame: &Frame,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<HostTensor> {
        let value = |(row, column, cell): (usize, usize, Option<&str>)| match cell {
            None => bail!(
                "row {row}, column {column} is empty: the row is shorter than the {} columns of others; fill it with a number or NaN",
                frame.end_column
            ),
            Some("") => bail!("row {row}, column {column} is empty; write a number or NaN there"),
            Some(cell) => parse(cell).ok_or_else(|| {
                let hint = if row == self.rows[frame.first_row].number {
                    format!(
                        ", or pass {} or {} to leave its row or the first column out",
                        self.flag("header", "yes"),
                        self.flag("index", "yes")
                    )
                } else {
                    ", or remove the row".to_owned()
                };
                anyhow!(
                    "row {row}, column {column} is {}, which is no number; write a plain one or NaN{hint}",
                    Quoted(cell)
                )
            }),
        };
        let shape = [self.rows.len() - frame.first_row, frame.end_column - frame.first_column]
            .map(|extent| extent as u64);
        Ok(HostTensor::new(shape, self.body(frame).map(value).collect::<Result<Vec<T>>>()?)?)
    }
}

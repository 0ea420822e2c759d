//! CSV, TSV and text matrices, as programs and spreadsheets save them.

mod cell;
mod frame;
mod index;
mod lines;

use anyhow::{Result, anyhow, bail, ensure};
use telegpu_graph::{DType, HostTensor, Quoted};

pub use cell::float;

use super::Request;
use super::hints::{Decimal, Delimiter, for_file};
use frame::Frame;
use lines::{Cells, is_comment};

const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

/// Rows are cut into cells again at each look, so that memory stays near the size of the text.
struct Table<'a> {
    /// Those that are neither blank nor comments.
    rows: Vec<Row<'a>>,
    delimiter: Delimiter,
    /// How many columns the comment above the first row names, which is where `numpy.savetxt` puts a header.
    commented_names: Option<usize>,
    request: &'a Request<'a>,
}

#[derive(Clone, Copy)]
struct Row<'a> {
    /// As an editor or a spreadsheet counts.
    number: usize,
    text: &'a str,
}

pub fn read(text: &str, request: &Request) -> Result<HostTensor> {
    let lines = lines::rows(text);
    let all = || lines.iter().copied();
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

    if let [_, .., Row { number, text }] = rows[..]
        && delimiter.split(text).first().is_some_and(|label| TOTALS.contains(&label.to_lowercase().as_str()))
    {
        request.note(format_args!("left out row {number}, {}, as a row of totals", Quoted(text)));
        rows.pop();
    }

    let comment = lines[..rows[0].number - 1].last().filter(|row| is_comment(row.text));
    let commented_names =
        comment.map(|row| delimiter.split(row.text.trim_start_matches(['#', '%', ' '])).len());
    let table = Table { rows, delimiter, commented_names, request };
    let frame = table.frame()?;
    if given.is_none() {
        table.doubt_columns(&frame)?;
    }
    // pandas writes a row of missing values as bare separators.
    let body = &table.rows[frame.first_row..];
    let is_inside = |row: &Row| (body[0].number..body[body.len() - 1].number).contains(&row.number);
    let below_header =
        all().skip(frame.first_row.checked_sub(1).map_or(0, |header| table.rows[header].number));
    if let Some(row) = below_header
        .filter(|row| is_inside(row) || !row.text.is_empty())
        .find(|row| delimiter.split(row.text).is_empty())
    {
        request.note(format_args!("left out rows without values, from row {}", row.number));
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

    /// Commas and spaces between digits may lie inside numbers.
    fn doubt_columns(&self, frame: &Frame) -> Result<()> {
        let rows = &self.rows[frame.first_row..];
        let name = match self.delimiter {
            Delimiter::Comma => "comma",
            Delimiter::Space if rows.iter().any(|row| row.text.contains(',')) => "space",
            _ => return Ok(()),
        };
        let remedy = format!(
            "pass {} for one column, or {}",
            self.flag("delimiter", "none"),
            self.flag("delimiter", name)
        );
        let has_leading_zero = |cell: &str| matches!(cell.as_bytes(), [b'0', b'0'..=b'9', ..]);
        let cells = self.body(frame).map_while(|(row, column, cell)| Some((row, column, cell?)));
        if let Some((row, column, cell)) = cells
            .filter(|(_, column, _)| *column > frame.first_column + 1)
            .find(|(.., cell)| has_leading_zero(cell))
        {
            bail!(
                "row {row}, column {column} is {}, so a {name} may lie inside a number; {remedy}",
                Quoted(cell)
            );
        }
        if frame.end_column == 1 || !rows.iter().all(|row| cell::is_number(row.text.trim())) {
            return Ok(());
        }
        if let Some(row) = rows.iter().find(|row| self.delimiter.split(row.text).len() < frame.end_column) {
            let column = self.delimiter.split(row.text).len() + 1;
            bail!(
                "row {}, column {column} is empty; fill it, or for one column pass {}",
                row.number,
                self.flag("delimiter", "none")
            );
        }
        let names = frame.first_row.checked_sub(1).map(|row| self.cells(row).len());
        let has_fractions = rows.iter().any(|row| row.text.contains(['.', 'e', 'E']));
        // Two columns of integers are how most people type a first matrix.
        let is_doubtful = names == Some(1) || (names.is_none() && (name == "space" || has_fractions));
        ensure!(!is_doubtful, "each row could also be one number; {remedy}");
        if names.is_none() {
            self.request.note(format_args!(
                "read as {} columns; if each row is one number, pass {}",
                frame.end_column,
                self.flag("delimiter", "none")
            ));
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
                let hint = if cell.contains(' ') && cell::is_number(cell) {
                    format!(
                        ", or pass {} or {}",
                        self.flag("delimiter", "space"),
                        self.flag("decimal", "comma")
                    )
                } else if column == frame.first_column + 1
                    && frame.first_row > 0
                    && self
                        .cells_from(frame.first_row)
                        .any(|cells| cells.get(column - 1).is_some_and(|cell| cell::is_label(cell)))
                {
                    format!(", or pass {} if that column is an index", self.flag("index", "yes"))
                } else if row == self.rows[frame.first_row].number
                    && (frame.first_row == 0
                        || !self.cells(frame.first_row).iter().any(|cell| cell::is_number(cell)))
                {
                    format!(", or pass {} if that row is a header", self.flag("header", "yes"))
                } else {
                    ", or remove its row or column".to_owned()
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

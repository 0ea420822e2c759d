//! Reads every row of a text matrix within its frame.

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use telegpu_graph::{DType, Element, HostTensor, Quoted};

use super::cell::{is_label, is_number, number, only_mark, plain};
use super::frame::Frame;
use super::reader::Table;
use super::rows::Row;
use crate::convert::EXACT_IN_F64;
use crate::hints::{Decimal, Delimiter};

const TOTALS: [&str; 4] = ["total", "totals", "grand total", "sum"];

impl Table<'_> {
    /// Gives i64 if every value is written as an integer and no float is wanted, and else f64.
    pub(super) fn values(&self, frame: &Frame) -> Result<HostTensor> {
        let wanted = self.request.wanted;
        if !wanted.is_some_and(DType::is_float)
            && let Ok(integers) = self.parse(frame, |cell, mark| plain(cell, mark)?.parse::<i64>().ok())
        {
            return Ok(integers);
        }
        let floats = self.parse(frame, number)?;
        if wanted.is_some_and(DType::is_integer)
            && let Some(large) = floats.iter_f64().find(|value| value.abs() >= EXACT_IN_F64 as f64)
        {
            bail!(
                "{large:e} may be rounded; write every value as an integer within i64, with no point or exponent"
            );
        }
        Ok(floats)
    }

    fn parse<T: Element>(
        &self,
        frame: &Frame,
        parse: impl Fn(&str, Decimal) -> Option<T>,
    ) -> Result<HostTensor> {
        let mut values = Vec::new();
        let mut decimal = frame.decimal;
        let mut has_read_point = false;
        let mut first_comment = None;
        let mut empty_row = None;
        let mut last_row: Option<Row> = None;
        let mut spacing = None;
        let mut previous_line = 0;
        for row in self.rows()? {
            let row = row?;
            let blank_lines = row.line.number - std::mem::replace(&mut previous_line, row.line.number) - 1;
            if self.is_comment(&row) {
                self.refuse_ambiguous_comment(&row, frame)?;
                first_comment.get_or_insert(row.line);
            } else if row.line.number <= frame.top {
                ensure!(
                    frame.has_headings || !row.cells.is_empty() || row.fields < frame.width.max(2),
                    "row {} has only empty cells; write numbers or NaN there, or delete the row",
                    row.line.number
                );
            } else if row.cells.is_empty() && row.line.text != "\"\"" {
                // pandas writes a row of missing values as bare separators, and a lone one as "".
                empty_row = empty_row.or((row.fields >= frame.width.max(2)).then_some(row.line.number));
            } else if let Some(number) = empty_row {
                bail!("row {number} has only empty cells; write numbers or NaN there, or delete the row");
            } else {
                // In a single column an empty cell is a blank line, unless every row has as many above it.
                if frame.width == 1 && last_row.is_some() {
                    ensure!(
                        *spacing.get_or_insert(blank_lines) == blank_lines,
                        "a blank line above row {} could be a missing value; write NaN there, or delete the line",
                        row.line.number
                    );
                }
                ensure!(
                    frame.header.as_ref() != Some(&row.line.text),
                    "row {} repeats the header; delete it, and append to the file without a header",
                    row.line.number
                );
                self.check_margins(&row, frame)?;
                values
                    .try_reserve(frame.values.len())
                    .context("this machine has no room for it; split the matrix")?;
                for column in frame.values.clone() {
                    // Once a point has been read as decimal, no later cell can make it a mark of thousands.
                    let agrees = |&mark: &Decimal| mark == Decimal::Point || !has_read_point;
                    decimal = decimal.or_else(|| only_mark(row.cell(column)).filter(agrees));
                    has_read_point |= row.cell(column).contains('.');
                    let mark = decimal.map_or_else(|| self.default_decimal_mark(&row, column), Ok)?;
                    values.push(
                        parse(row.cell(column), mark).ok_or_else(|| self.bad_cell(&row, column, frame))?,
                    );
                }
                last_row = Some(row);
            }
        }
        if let Some(Row { line, cells, .. }) = last_row.filter(|row| row.line.number > frame.first_row) {
            ensure!(
                !cells
                    .iter()
                    .take(frame.values.start)
                    .any(|label| TOTALS.contains(&label.to_lowercase().as_str())),
                "row {}, {}, could be totals or values; delete it, or give it another label to keep it",
                line.number,
                Quoted(&line.text)
            );
        }
        if let Some(line) = first_comment {
            self.request.note(format_args!(
                "left out comments, from row {}, {}",
                line.number,
                Quoted(&line.text)
            ));
        }
        if let Some(number) = empty_row {
            self.request.note(format_args!("left out the empty rows at its end, from row {number}"));
        }
        let columns = frame.values.len();
        Ok(HostTensor::new([(values.len() / columns) as u64, columns as u64], values)?)
    }

    /// A row whose label is `% change` or `# of items` starts as a comment does.
    fn refuse_ambiguous_comment(&self, row: &Row, frame: &Frame) -> Result<()> {
        let has_labels = frame.values.start > 0;
        let is_spaced_label =
            has_labels && self.delimiter == Delimiter::Space && row.cells.len() > frame.width;
        let fits = is_spaced_label || (row.cells.len()..=row.fields).contains(&frame.width);
        let holds_values = row.cells.iter().skip(1).any(|cell| !cell.is_empty() && !is_label(cell));
        let label = row.cell(0).trim_start_matches(['#', '%', ' ']);
        // A spreadsheet shows a number that does not fit its column as ####.
        let is_commented_out = !has_labels && (row.cell(0).len() == 1 || is_number(label));
        ensure!(
            self.comments.is_some() || !fits || !holds_values || is_commented_out,
            "row {}, {}, could be a comment or values; pass {}",
            row.line.number,
            Quoted(&row.line.text),
            self.choice("comments", "yes", "no")
        );
        Ok(())
    }

    /// The frame comes from the first rows, so a later one could have a number outside it.
    fn check_margins(&self, row: &Row, frame: &Frame) -> Result<()> {
        for column in (0..frame.values.start).chain(frame.values.end..row.cells.len()) {
            let cell = row.cell(column);
            ensure!(
                frame.index.contains(&column) || cell.is_empty() || (column < frame.width && is_label(cell)),
                "{} is in a column that has no values above it; fill or remove that column, or pass {} if it is an index",
                place(row, column),
                self.flag("index", "yes")
            );
        }
        Ok(())
    }

    /// Picks the mark for a cell while no other has settled it. Only between semicolons may a point part thousands.
    fn default_decimal_mark(&self, row: &Row, column: usize) -> Result<Decimal> {
        let cell = row.cell(column);
        let has_mark = cell.contains(',') || (cell.contains('.') && self.delimiter == Delimiter::Semicolon);
        ensure!(
            !has_mark || !is_number(cell),
            "{} could have a decimal mark or a mark of thousands; pass {}",
            place(row, column),
            self.choice("decimal", "point", "comma")
        );
        Ok(Decimal::Point)
    }

    fn bad_cell(&self, row: &Row, column: usize, frame: &Frame) -> Error {
        let cell = row.cell(column);
        if is_number(cell) {
            return anyhow!(
                "{} has the wrong mark; use a decimal point or a decimal comma throughout",
                place(row, column)
            );
        }
        let mut remedies = "write a plain number or NaN there".to_owned();
        let mut suggest = |name, value, condition| {
            remedies += &format!(", or pass {} if {condition}", self.flag(name, value));
        };
        if row.line.number == frame.first_row {
            suggest("header", "yes", "that row is a header");
        }
        if column == frame.values.start && frame.index.is_empty() && frame.values.len() > 1 {
            suggest("index", "yes", "that column is an index");
        }
        if column >= row.fields && frame.width == 2 && self.delimiter == Delimiter::Comma {
            suggest("delimiter", "none", "each row is one number");
        }
        let content = if cell.is_empty() {
            "empty".to_owned()
        } else {
            format!("{}, which is no number", Quoted(cell))
        };
        anyhow!("row {}, column {} is {content}; {remedies}", row.line.number, column + 1)
    }
}

fn place(row: &Row, column: usize) -> String {
    format!("{} in row {}, column {}", Quoted(row.cell(column)), row.line.number, column + 1)
}

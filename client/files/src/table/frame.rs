//! Tells a text matrix's values from the titles, headers and labels around them, by its first rows.
//!
//! Numbers are left out only where the file or a flag marks them as names. Numbers that merely look like a header or
//! an index stop the command.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use telegpu_graph::Quoted;

use super::cell::{is_date, is_digits, is_float, is_label, is_number, may_be_amounts, number, only_mark};
use super::reader::Table;
use super::rows::Row;
use crate::hints::{Answer, Decimal, Delimiter, for_file};

/// Where the values lie. Columns are counted from 0.
pub struct Frame {
    /// The rows of the matrix are those below this line.
    pub top: u64,
    /// The first row of values is on this line.
    pub first_row: u64,
    /// These columns are left out whatever they hold. Other columns outside `values` may hold only labels.
    pub index: Range<usize>,
    pub values: Range<usize>,
    pub width: usize,
    pub has_headings: bool,
    /// The header's line, if it stands above labels or an index, so that no row of values can equal it by chance.
    pub header: Option<String>,
    /// The decimal mark is known here if a flag or the first rows settle it.
    pub decimal: Option<Decimal>,
}

impl Table<'_> {
    /// `commented_names` counts the cells of the comment above the sample, where `numpy.savetxt` puts a header.
    pub(super) fn frame(&self, sample: &[Row], commented_names: usize) -> Result<Frame> {
        let (headings, body) = sample.split_at(self.count_headings(sample, commented_names)?);
        let width = body.iter().map(|row| row.cells.len()).max().unwrap_or_default();
        // A header may lack a cell for the index.
        let header = headings.iter().rfind(|row| row.cells.len() + 1 >= width);
        let full_header = header.filter(|header| header.cells.len() >= width);
        // A column that has a name and no values counts as missing values, and not as a margin.
        let margin = body.iter().chain(full_header).map(Row::leading_blanks).min().unwrap_or_default();
        let width = full_header.map_or(width, |header| header.cells.len().min(body[0].fields).max(width));
        ensure!(
            margin == 0 || !headings.is_empty() || self.delimiter != Delimiter::Comma,
            "column 1 has only empty cells; write numbers or NaN there, or delete the column"
        );
        if self.is_delimiter_guessed {
            self.refuse_ambiguous_delimiter(body, header)?;
        }

        let holds_labels = |&column: &usize| {
            let mut cells = body.iter().map(|row| row.cell(column));
            is_label(body[0].cell(column)) && cells.all(|cell| cell.is_empty() || is_label(cell))
        };
        let index_columns = match for_file(&self.request.hints.index, self.request.path) {
            Some(answer) => usize::from(answer == Answer::Yes),
            None if width < margin + 2 => 0,
            None => self.count_index_columns(body, header, margin..width)?,
        };
        let index = margin..margin + index_columns;
        ensure!(index.end < width, "it has no column beside its index; pass {}", self.flag("index", "no"));
        let start = index.end + (index.end..width - 1).take_while(holds_labels).count();
        let end =
            width - (start + 1..width).rev().take_while(|at| header.is_some() && holds_labels(at)).count();

        for column in (index.end..start).chain(end..width) {
            let as_labels = if column == margin {
                format!("pass {}", self.flag("index", "yes"))
            } else {
                "delete it".to_owned()
            };
            ensure!(
                !may_be_amounts(body.iter().map(|row| row.cell(column))),
                "column {}, from {} on, could be labels or amounts; write amounts as plain numbers, or {as_labels}",
                column + 1,
                Quoted(body[0].cell(column))
            );
        }
        for Row { line, .. } in headings {
            self.request.note(format_args!(
                "left out row {}, {}, as a title or header",
                line.number,
                Quoted(&line.text)
            ));
        }
        for column in (margin..start).chain(end..width) {
            let kind = if column < start { "an index" } else { "text" };
            let first = Quoted(body[0].cell(column));
            self.request.note(format_args!("left out column {}, from {first} on, as {kind}", column + 1));
        }
        let first_row = body[0].line.number;
        let top =
            headings.last().filter(|_| full_header.is_some()).map_or(first_row - 1, |row| row.line.number);
        let mut cells = body.iter().flat_map(|row| row.cells.iter().take(end).skip(start));
        let decimal =
            for_file(&self.request.hints.decimal, self.request.path).or_else(|| cells.find_map(only_mark));
        Ok(Frame {
            top,
            first_row,
            index,
            values: start..end,
            width,
            has_headings: !headings.is_empty(),
            header: header.filter(|_| start > 0).map(|row| row.line.text.clone()),
            decimal,
        })
    }

    /// Counts the rows that are titles or headers. At least one row is left.
    fn count_headings(&self, sample: &[Row], commented_names: usize) -> Result<usize> {
        let is_words = |row: &&Row| row.cells.iter().all(|cell| cell.is_empty() || is_label(cell));
        let header_answer = for_file(&self.request.hints.header, self.request.path);
        let mut count = sample.iter().take_while(is_words).count();
        // A label with empty cells beside it is a row of missing values, if it is a date or lies below the header.
        let lacks_values = |&at: &usize| {
            let row = &sample[at];
            let is_below_header = sample[..at].iter().any(|above| above.cells.len() == row.fields);
            row.cells.len() == 1 && row.fields > 1 && (is_below_header || is_date(row.cell(0)))
        };
        if header_answer != Some(Answer::Yes) {
            count = (0..count).find(lacks_values).unwrap_or(count);
        }
        if let [first, _, ..] = &sample[count..] {
            let width = first.cells.len();
            // A title of one cell is no header, unless the rows have one cell too.
            let has_names = commented_names == width
                || sample[..count]
                    .iter()
                    .any(|row| row.cells.len() == width || row.cells.len() + 1 >= width.max(3));
            let is_header = match header_answer {
                Some(Answer::Yes) => !has_names || !first.cells.iter().any(is_number),
                Some(Answer::No) => false,
                // pandas gives each level of the columns' names a row, with a blank cell above the index.
                None if has_names => {
                    let has_blank_corner = |row: &Row| row.leading_blanks() == 1;
                    sample[..count].last().is_some_and(has_blank_corner)
                        && has_blank_corner(first)
                        && sample[count + 1..].iter().all(|row| row.leading_blanks() == 0)
                }
                None => self.is_header_of_numbers(first, &sample[count + 1..])?,
            };
            if is_header {
                count += 1 + sample[count + 1..].iter().take_while(is_words).count();
            }
        }
        ensure!(
            count < sample.len(),
            "it has no row of numbers down to {}; check the file, or pass --delimiter",
            Quoted(sample.last().map_or("", |row| &row.line.text))
        );
        Ok(count)
    }

    /// pandas numbers columns that have no names, and R quotes names. Both leave the cell above the index blank.
    fn is_header_of_numbers(&self, row: &Row, below: &[Row]) -> Result<bool> {
        let next = &below[0];
        let names = row.cells.iter().skip_while(|cell| cell.is_empty() || is_label(cell));
        let is_numbered = names.clone().next().is_some() && counts_from(0, names.clone());
        let is_quoted = row.line.text.ends_with('"')
            && !next.line.text.ends_with('"')
            && !names.clone().any(|name| name.contains(','));
        let has_blank_corner = is_blank_name(row.cell(next.leading_blanks()));
        let lacks_corner = row.cells.len() + 1 == next.cells.len()
            && (is_quoted || counts_from(0, below.iter().map(|row| row.cell(0))));
        if (is_numbered || is_quoted) && (has_blank_corner || lacks_corner) {
            return Ok(true);
        }

        let is_year = |cell: &str| cell.parse().is_ok_and(|year: u32| (1800..2200).contains(&year));
        let is_years = names.clone().count() > 1
            && names.clone().all(is_year)
            && !next.cells.iter().skip(1).any(is_year);
        // Integers between spaces come from NumPy, which writes no header.
        let is_from_numpy = self.delimiter == Delimiter::Space
            && row.cells.len() > 1
            && !below.iter().any(|row| row.cells.iter().any(is_float));
        // A pivot table names its columns by the values of a key.
        let is_pivot = is_label(row.cell(0))
            && names.clone().count() > 1
            && names.clone().all(is_digits)
            && below.iter().all(|row| row.cells.iter().skip(1).all(is_float));
        ensure!(
            !(is_quoted || is_years || is_pivot || (is_numbered && !is_from_numpy)),
            "row {}, {}, could be a header or values; pass {}",
            row.line.number,
            Quoted(&row.line.text),
            self.choice("header", "yes", "no")
        );
        Ok(false)
    }

    /// How many of the first columns the header marks as an index, by giving them no name.
    fn count_index_columns(
        &self,
        body: &[Row],
        header: Option<&Row>,
        columns: Range<usize>,
    ) -> Result<usize> {
        let first = body.iter().map(|row| row.cell(columns.start));
        let counts = |start| body.len() > start + 1 && counts_from(start, first.clone());
        // R quotes its row names, and no value.
        let is_quoted =
            body.iter().all(|row| row.line.text.starts_with('"') && !row.line.text.ends_with('"'))
                && !first.clone().any(|cell| cell.contains(','));
        let name = header
            .filter(|header| header.cells.len() >= columns.end)
            .map(|header| header.cell(columns.start));
        let short_header = header.filter(|_| name.is_none() && columns.start == 0);
        let marked = match (header, short_header) {
            // A title may be one cell shorter than the rows by chance, above all where spaces part its words.
            (_, Some(header)) => {
                let is_title = header.cells.len() == 1
                    || self.delimiter == Delimiter::Space
                    || header.line.text.contains(", ");
                let is_counted = counts_from(0, first.clone()) || counts_from(1, first.clone());
                usize::from(is_quoted || (is_counted && (!is_title || counts_from(0, &header.cells))))
            }
            (Some(header), _) if name.is_some() => {
                columns.clone().take_while(|&column| is_blank_name(header.cell(column))).count()
            }
            _ => 0,
        };

        let has_floats = |row: &Row| row.cells.iter().skip(columns.start).take(marked).any(is_float);
        let is_beside_floats = body.iter().all(|row| row.cells.iter().skip(columns.start + 1).all(is_float));
        let cause = if marked > 0 && !body.iter().any(has_floats) {
            return Ok(marked);
        } else if !first.clone().all(is_number) && marked == 0 {
            return Ok(0);
        } else if marked > 0
            || (short_header.is_some_and(|row| row.cells.len() > 1) && first.clone().all(is_digits))
        {
            "has no name in the header"
        } else if name.is_some_and(|name| name.eq_ignore_ascii_case("index")) {
            "is named index"
        } else if is_quoted {
            "is in quotes"
        } else if (is_beside_floats && (counts(0) || counts(1)))
            || (counts(0) && body.len() > 2 && self.delimiter != Delimiter::Space)
        {
            "counts the rows"
        } else {
            return Ok(0);
        };
        bail!(
            "column {} {cause}, so it could be an index or values; pass {}",
            columns.start + 1,
            self.choice("index", "yes", "no")
        )
    }

    /// Stops where the guessed delimiter may be wrong, since commas and spaces between digits may lie inside numbers.
    fn refuse_ambiguous_delimiter(&self, body: &[Row], header: Option<&Row>) -> Result<()> {
        let lines = body.iter().map(|row| row.line.text.trim());
        let name = match self.delimiter {
            Delimiter::Comma => "comma",
            Delimiter::Space if lines.clone().any(|line| line.contains(',')) => "space",
            _ => return Ok(()),
        };
        let remedy = format!(
            "pass {} for one column, or {}",
            self.flag("delimiter", "none"),
            self.flag("delimiter", name)
        );
        for row in body {
            let mut numbers = row.cells.iter().skip_while(|cell| !is_number(cell)).skip(1);
            if let Some(cell) =
                numbers.find(|cell| matches!(cell.as_bytes(), [b'0', b'0'..=b'9', ..]) && is_number(cell))
            {
                bail!(
                    "row {} has the cell {}, so a {name} may lie inside a number; {remedy}",
                    row.line.number,
                    Quoted(cell)
                );
            }
        }
        let is_doubtful = match header {
            _ if body.iter().all(|row| row.cells.len() == 1) || !lines.clone().all(is_number) => false,
            Some(header) => header.cells.len() == 1,
            // Two columns of small integers are plain CSV, although a decimal comma looks the same.
            None => {
                name == "space"
                    || lines.clone().any(|line| line.contains(['.', 'e', 'E']))
                    || lines.clone().all(|line| number(line, Decimal::Point).is_some())
            }
        };
        ensure!(!is_doubtful, "each row could also be one number; {remedy}");
        Ok(())
    }
}

fn counts_from<'a>(start: usize, cells: impl IntoIterator<Item = &'a str>) -> bool {
    cells.into_iter().zip(start..).all(|(cell, count)| cell == count.to_string())
}

/// pandas spells a blank name so when it saves a file that it has read.
fn is_blank_name(cell: &str) -> bool {
    cell.is_empty() || cell == "Unnamed: 0"
}

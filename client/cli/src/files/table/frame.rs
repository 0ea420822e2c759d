//! Tells a text matrix's values from the titles and headers above them.

use anyhow::{Result, bail, ensure};
use telegpu_graph::Quoted;

use super::cell::{is_label, is_number, is_written_as_float};
use super::lines::Cells;
use super::{Row, Table};
use crate::files::hints::{Answer, Delimiter, for_file};

/// Rows below the first that are looked at to tell what that one is.
pub const SAMPLE: usize = 100;

pub struct Frame {
    pub first_row: usize,
    pub first_column: usize,
    pub end_column: usize,
}

pub fn counts_from<'a>(start: usize, cells: impl IntoIterator<Item = &'a str>) -> bool {
    cells.into_iter().zip(start..).all(|(cell, count)| cell == count.to_string())
}

pub fn counts<'a>(cells: impl IntoIterator<Item = &'a str> + Clone) -> bool {
    counts_from(0, cells.clone()) || counts_from(1, cells)
}

pub fn names_index(cell: &str) -> bool {
    ["", "unnamed: 0", "index"].iter().any(|name| cell.eq_ignore_ascii_case(name))
}

pub fn leading_blanks(cells: &Cells) -> usize {
    cells.iter().take_while(|cell| cell.is_empty()).count()
}

impl Table<'_> {
    pub(super) fn frame(&self) -> Result<Frame> {
        let mut first_row = self.rows.iter().enumerate().take_while(|(at, _)| self.is_text(*at)).count();
        ensure!(
            first_row < self.rows.len(),
            "it holds no row of numbers. Its last line is {}; check the file, or pass --delimiter",
            Quoted(self.rows.last().map_or("", |row| row.text))
        );
        let header_hint = for_file(&self.request.hints.header, self.request.path);
        let first = self.cells(first_row);
        let above = first_row.checked_sub(1).map(|row| self.cells(row).len());
        // A title of one cell is no header, unless the rows have one too.
        let has_named_columns = above
            .is_some_and(|names| names == first.len() || names + 1 >= first.len().max(3))
            || self.commented_names == Some(first.len());
        let has_numbered_columns = first_row + 1 < self.rows.len()
            && match header_hint {
                Some(Answer::Yes) => !has_named_columns || !first.iter().any(|cell| is_number(cell)),
                Some(Answer::No) => false,
                None => !has_named_columns && self.is_numbered_header(first_row)?,
            };
        for (at, Row { number, text }) in
            self.rows[..first_row + usize::from(has_numbered_columns)].iter().enumerate()
        {
            let undoing = if at == first_row {
                format!("; {} keeps it", self.flag("header", "no"))
            } else {
                String::new()
            };
            self.request
                .note(format_args!("left out row {number}, {}, as a title or header{undoing}", Quoted(text)));
        }
        first_row += usize::from(has_numbered_columns);

        let (mut margin, mut width) = (usize::MAX, 0);
        for cells in self.cells_from(first_row) {
            (margin, width) = (leading_blanks(&cells).min(margin), cells.len().max(width));
        }
        let header = first_row.checked_sub(1).map(|row| self.cells(row)).filter(|header| {
            header.len() + 1 >= width && (header.len() > 1 || has_numbered_columns || width <= 2)
        });
        // A column that has a name and no values is missing, not a margin.
        let fields = self.delimiter.fields(self.rows[first_row].text);
        let named = header.as_ref().filter(|header| header.len() > width && fields >= header.len());
        margin =
            margin.min(header.as_ref().filter(|header| header.len() >= width).map_or(margin, leading_blanks));
        let columns = self.skip_labels(first_row, margin..named.map_or(width, Vec::len), header)?;
        Ok(Frame { first_row, first_column: columns.start, end_column: columns.end })
    }

    /// Whether a row above the first row of values is a title or a header.
    fn is_text(&self, row: usize) -> bool {
        let cells = self.cells(row);
        let mut filled = cells.iter().filter(|cell| !cell.is_empty());
        let last = self.cells(self.rows.len() - 1);
        if filled.clone().all(|cell| is_label(cell)) {
            // "1kg,2kg" is more likely a row of values.
            return cells.len() != last.len()
                || !cells
                    .iter()
                    .all(|cell| cell.starts_with(|sign: char| sign.is_ascii_digit() || sign == '-'));
        }
        // Such as "Run 3 results", but not a row of values behind a label like the next row's.
        let is_like_values = cells.len() == last.len()
            || (is_label(last[leading_blanks(&last)]) && filled.clone().skip(1).all(|cell| !is_label(cell)));
        let is_mostly_text = filled.clone().filter(|cell| is_label(cell)).count() > 1
            && last.iter().all(|cell| !is_label(cell));
        filled.next().is_some_and(|first| is_label(first)) && (!is_like_values || is_mostly_text)
    }

    /// pandas numbers columns that have no names.
    fn is_numbered_header(&self, row: usize) -> Result<bool> {
        let (cells, below) = (self.cells(row), Vec::from_iter(self.cells_from(row + 1).take(SAMPLE)));
        let (blanks, width) = (leading_blanks(&cells), below[0].len());
        let first_cells = below.iter().map(|cells| cells[leading_blanks(cells)]);
        let has_corner = blanks == leading_blanks(&below[0]) + 1
            || names_index(cells[blanks])
            || (self.delimiter == Delimiter::Space && cells.len() + 1 == width);
        let has_row_labels = first_cells.clone().all(is_label);
        let names = cells[blanks..]
            .iter()
            .copied()
            .skip_while(|cell| names_index(cell) || (has_row_labels && is_label(cell)));
        let values = below.iter().flatten().filter(|cell| !cell.is_empty() && !is_label(cell));
        // R quotes its column names, and no value.
        let is_quoted = |row: usize| self.rows[row].text.ends_with('"');
        let (is_certain, is_possible) = if is_quoted(row)
            && self.rows[row].text.starts_with('"')
            && !is_quoted(row + 1)
            && !cells.concat().contains(',')
        {
            (true, true)
        } else if has_corner {
            let is_certain = has_row_labels
                || (counts(names.clone())
                    && (below.len() > 1 && counts(first_cells) || counts_from(0, names)));
            (is_certain, self.delimiter != Delimiter::Space)
        } else if counts_from(0, names.clone()) {
            // Between spaces, NumPy's integers are far more common than pandas's header.
            let is_spaced = self.delimiter == Delimiter::Space && width > 1;
            let is_certain = width > 1 && !is_spaced && values.clone().all(|cell| is_written_as_float(cell));
            (is_certain, !is_spaced || values.clone().any(|cell| is_written_as_float(cell)))
        } else {
            // Such as "country,2019,2020".
            let is_year = |cell: &str| cell.parse().is_ok_and(|year: u32| (1800..2200).contains(&year));
            (
                false,
                names.clone().count() > 1
                    && names.clone().all(is_year)
                    && !below[0].last().is_some_and(|cell| is_year(cell)),
            )
        };
        if is_possible && !is_certain {
            let Row { number, text } = self.rows[row];
            bail!(
                "row {number}, {}, could be a header or values; pass {}",
                Quoted(text),
                self.choice("header", "yes", "no")
            );
        }
        Ok(is_certain)
    }
}

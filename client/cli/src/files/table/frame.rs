//! Tells a text matrix's values from the titles, headers and index around them.

use anyhow::{Result, bail, ensure};
use telegpu_graph::Quoted;

use super::cell::{is_label, is_written_as_float};
use super::lines::Cells;
use super::{Row, Table};
use crate::files::hints::{Answer, Delimiter, for_file};

/// Rows below the first that are looked at to tell what that one is.
const SAMPLE: usize = 100;

pub struct Frame {
    pub first_row: usize,
    pub first_column: usize,
    /// The end of the longest row, or of the header.
    pub end_column: usize,
}

fn counts_from<'a>(start: usize, cells: impl IntoIterator<Item = &'a str>) -> bool {
    cells.into_iter().zip(start..).all(|(cell, count)| cell == count.to_string())
}

fn counts<'a>(cells: impl IntoIterator<Item = &'a str> + Clone) -> bool {
    counts_from(0, cells.clone()) || counts_from(1, cells)
}

fn names_index(cell: &str) -> bool {
    ["", "unnamed: 0", "index"].iter().any(|name| cell.eq_ignore_ascii_case(name))
}

fn leading_blanks(cells: &Cells) -> usize {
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
        let has_named_columns =
            first_row > 0 && self.cells(first_row - 1).len() + 1 >= self.cells(first_row).len().max(3);
        let has_numbered_columns = first_row + 1 < self.rows.len()
            && !has_named_columns
            && match header_hint {
                Some(answer) => answer == Answer::Yes,
                None => self.is_numbered_header(first_row)?,
            };
        first_row += usize::from(has_numbered_columns);
        for Row { number, text } in &self.rows[..first_row] {
            self.request.note(format_args!("left out row {number}, {}, as a title or header", Quoted(text)));
        }

        let (mut margin, mut width) = (usize::MAX, 0);
        for cells in self.cells_from(first_row) {
            (margin, width) = (leading_blanks(&cells).min(margin), cells.len().max(width));
        }
        let header = first_row.checked_sub(1).map(|row| self.cells(row)).filter(|header| {
            header.len() + 1 >= width && (header.len() > 1 || has_numbered_columns || width == 2)
        });
        // A column that has a name and no values is missing, not a margin.
        let named = header
            .as_ref()
            .filter(|header| self.delimiter != Delimiter::Space && width > 1 && header.len() == width + 1);
        margin =
            margin.min(header.as_ref().filter(|header| header.len() >= width).map_or(margin, leading_blanks));
        let end_column = named.map_or(width, Vec::len);
        Ok(Frame { first_row, first_column: self.skip_index(first_row, margin..width, header)?, end_column })
    }

    /// Whether a row above the first row of values is a title or a header.
    fn is_text(&self, row: usize) -> bool {
        let cells = self.cells(row);
        let mut filled = cells.iter().filter(|cell| !cell.is_empty());
        if filled.clone().all(|cell| is_label(cell)) {
            return true;
        }
        // Such as "Run 3 results", but not a row of values behind a label like the next row's.
        let last = self.cells(self.rows.len() - 1);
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
        let (is_certain, is_possible) = if has_corner {
            let is_certain = has_row_labels
                || (counts(names.clone())
                    && (below.len() > 1 && counts(first_cells) || counts_from(0, names)));
            (is_certain, self.delimiter != Delimiter::Space)
        } else if counts_from(0, names.clone()) && self.delimiter != Delimiter::Space
            || (width == 1 && cells == ["0"])
        {
            let values = below.iter().flatten().filter(|cell| !cell.is_empty() && !is_label(cell));
            (width > 1 && values.clone().all(|cell| is_written_as_float(cell)), true)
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

    /// Gives the first column of values.
    fn skip_index(
        &self,
        first_row: usize,
        columns: std::ops::Range<usize>,
        header: Option<Cells>,
    ) -> Result<usize> {
        let hint = for_file(&self.request.hints.index, self.request.path);
        let column = |at: usize| {
            Vec::from_iter(self.cells_from(first_row).map(|cells| cells.get(at).copied().unwrap_or_default()))
        };
        let (start, first) = (columns.start, column(columns.start));
        let is_marked = header.is_some_and(|header| {
            // R leaves the index without a cell in the header, but a title may be as long by chance.
            let is_row_names = counts(first.iter().copied()) || self.rows[first_row].text.starts_with('"');
            let is_one_short = header.len() + 1 == columns.end && start == 0 && is_row_names;
            is_one_short
                || (header.len() >= columns.end && header.get(start).is_some_and(|name| names_index(name)))
        });
        let has_index = match hint {
            Some(Answer::No) => return Ok(start),
            Some(Answer::Yes) => true,
            None if columns.len() < 2 => false,
            None if is_marked => true,
            None => {
                self.doubt_counting(first_row, start, &first)?;
                false
            }
        };
        let is_labels = |at: &usize| {
            self.cells_from(first_row).all(|cells| cells.get(*at).is_some_and(|cell| is_label(cell)))
        };
        let after_index = start + usize::from(has_index);
        let end = after_index + (after_index..columns.end.saturating_sub(1)).take_while(is_labels).count();
        ensure!(end < columns.end, "it has no column beside its index; pass {}", self.flag("index", "no"));
        for at in start..end {
            self.request.note(format_args!(
                "left out column {}, from {} on, as an index",
                at + 1,
                Quoted(self.cells(first_row).get(at).unwrap_or(&""))
            ));
        }
        Ok(end)
    }

    /// A first column that counts may be an index with no header to say so.
    fn doubt_counting(&self, first_row: usize, start: usize, first: &[&str]) -> Result<()> {
        let from_zero = first.len() > 1 && counts_from(0, first.iter().copied());
        let from_one = first.len() > 2 && counts_from(1, first.iter().copied());
        if !from_zero && !from_one {
            return Ok(());
        }
        let mut others =
            self.cells_from(first_row).take(SAMPLE).flat_map(|cells| cells.into_iter().skip(start + 1));
        if others.all(is_written_as_float) {
            bail!(
                "column {} counts the rows, so it could be an index or values; pass {}",
                start + 1,
                self.choice("index", "yes", "no")
            );
        }
        self.request.note(format_args!(
            "column {} counts the rows, and is read as values; {} leaves it out",
            start + 1,
            self.flag("index", "yes")
        ));
        Ok(())
    }
}

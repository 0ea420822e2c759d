//! Tells a text matrix's index, and other columns of text, from its values.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use telegpu_graph::Quoted;

use super::Table;
use super::cell::{is_label, is_written_as_float};
use super::frame::{SAMPLE, counts, counts_from, leading_blanks, names_index};
use super::lines::Cells;
use crate::files::hints::{Answer, for_file};

impl Table<'_> {
    /// Gives the columns that hold values.
    pub(super) fn skip_labels(
        &self,
        first_row: usize,
        columns: Range<usize>,
        header: Option<Cells>,
    ) -> Result<Range<usize>> {
        let is_labels = |at: &usize| {
            self.cells_from(first_row).all(|cells| cells.get(*at).is_some_and(|cell| is_label(cell)))
        };
        let hint = for_file(&self.request.hints.index, self.request.path);
        let mut start = columns.start
            + match hint {
                Some(Answer::No) => return Ok(columns),
                Some(Answer::Yes) => 1,
                None if columns.len() < 2 || is_labels(&columns.start) => 0,
                None => self.numbered_index_columns(first_row, &columns, header.as_ref())?,
            };
        start += (start..columns.end.saturating_sub(1)).take_while(is_labels).count();
        ensure!(start < columns.end, "it has no column beside its index; pass {}", self.flag("index", "no"));
        let end = columns.end
            - (start + 1..columns.end).rev().take_while(|at| header.is_some() && is_labels(at)).count();
        for at in (columns.start..start).chain(end..columns.end) {
            let (first, what) =
                (self.cells(first_row).get(at).copied(), if at < start { "an index" } else { "text" });
            self.request.note(format_args!(
                "left out column {}, from {} on, as {what}",
                at + 1,
                Quoted(first.unwrap_or_default())
            ));
        }
        Ok(start..end)
    }

    fn numbered_index_columns(
        &self,
        first_row: usize,
        columns: &Range<usize>,
        header: Option<&Cells>,
    ) -> Result<usize> {
        let first = Vec::from_iter(
            self.cells_from(first_row).map(|cells| cells.get(columns.start).copied().unwrap_or_default()),
        );
        // R quotes its row names, and no value.
        let is_quoted =
            self.rows[first_row..].iter().all(|row| row.text.starts_with('"') && !row.text.ends_with('"'));
        if is_quoted && !first.iter().any(|cell| cell.contains(',')) {
            return Ok(1);
        }
        match header {
            Some(header) if header.len() >= columns.end && names_index(header[columns.start]) => {
                return Ok(leading_blanks(header).saturating_sub(columns.start).max(1));
            }
            // An index may have no cell in the header, but a title may be as long by chance.
            Some(header) if header.len() + 1 == columns.end && columns.start == 0 => {
                if counts(first.iter().copied()) {
                    return Ok(1);
                }
                if header.len() > 1 && first.iter().all(|cell| cell.parse::<u64>().is_ok()) {
                    bail!(
                        "column 1 has no name in the header, so it could be an index or values; pass {}",
                        self.choice("index", "yes", "no")
                    );
                }
            }
            _ => {}
        }
        self.doubt_counting(first_row, columns.start, &first).map(|()| 0)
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

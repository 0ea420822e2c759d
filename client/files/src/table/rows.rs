//! Cutting lines into cells.

use anyhow::Result;
use csv::{ReaderBuilder, StringRecord};

use super::csv_input::CsvInput;
use crate::hints::Delimiter;
use crate::lines::Line;

pub struct Row {
    /// The row starts on this line.
    pub line: Line,
    /// The cells are trimmed and unquoted, and the empty ones at the end are left out.
    pub cells: StringRecord,
    /// This counts the cells with the empty ones at the end.
    pub fields: usize,
}

impl Row {
    /// A cell past the end of the row is empty.
    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).unwrap_or_default()
    }

    pub fn leading_blanks(&self) -> usize {
        self.cells.iter().take_while(|cell| cell.is_empty()).count()
    }
}

/// Yields a row for each line, or for several lines where a quoted cell spans them.
pub struct Rows<L> {
    reader: csv::Reader<CsvInput<L>>,
    record: StringRecord,
    delimiter: Delimiter,
}

impl<L: Iterator<Item = Result<Line>>> Rows<L> {
    pub fn new(lines: L, delimiter: Delimiter) -> Self {
        let reader = ReaderBuilder::new()
            .delimiter(delimiter.sign())
            .has_headers(false)
            .flexible(true)
            .from_reader(CsvInput::new(lines, delimiter));
        Self { reader, record: StringRecord::new(), delimiter }
    }

    fn read(&mut self) -> Result<Option<Row>> {
        self.reader.read_record(&mut self.record)?;
        let Some(line) = self.reader.get_mut().finish_row() else { return Ok(None) };
        let mut row = Row { line, cells: StringRecord::new(), fields: 0 };
        for cell in self.record.iter().map(trimmed) {
            if cell.is_empty() {
                row.fields += usize::from(self.delimiter != Delimiter::Space);
                continue;
            }
            while row.cells.len() < row.fields {
                row.cells.push_field("");
            }
            row.cells.push_field(cell);
            row.fields += 1;
        }
        Ok(Some(row))
    }
}

impl<L: Iterator<Item = Result<Line>>> Iterator for Rows<L> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn trimmed(field: &str) -> &str {
    let is_padding = |sign: char| sign.is_whitespace() || ['\u{FEFF}', '\u{200B}', '\u{1A}'].contains(&sign);
    let cell = field.trim_matches(is_padding);
    // The CSV reader leaves the quotes of a cell that follows a space.
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
}

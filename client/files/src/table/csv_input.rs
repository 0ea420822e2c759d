//! Hands a text matrix to the CSV reader one line at a time, so that each row's line number and text are known.

use std::io::{self, Cursor, Read};

use anyhow::{Result, ensure};

use super::cell::SPREADSHEET_ERRORS;
use crate::hints::Delimiter;
use crate::lines::{Line, MAX_LINE_BYTES};

const MAX_COLUMNS: usize = 1 << 22;

/// `numpy.savetxt`, Octave and MATLAB put their remarks behind `#` or `%`.
pub fn starts_as_comment(line: &str) -> bool {
    let line = line.trim_start();
    line.strip_prefix(['#', '%']).is_some_and(|rest| !rest.starts_with(|digit: char| digit.is_ascii_digit()))
        && !SPREADSHEET_ERRORS.iter().any(|error| line.starts_with(error))
}

pub struct CsvInput<L> {
    lines: L,
    delimiter: Delimiter,
    unread: Cursor<Vec<u8>>,
    open_row: Option<OpenRow>,
}

/// A row that the CSV reader has begun. The reader holds a row whole, so its size is limited here.
struct OpenRow {
    first_line: Line,
    bytes: usize,
    delimiters: usize,
}

impl<L: Iterator<Item = Result<Line>>> CsvInput<L> {
    pub fn new(lines: L, delimiter: Delimiter) -> Self {
        Self { lines, delimiter, unread: Cursor::default(), open_row: None }
    }

    /// Gives the line on which the row that was just read starts, or `None` at the end of the file.
    pub fn finish_row(&mut self) -> Option<Line> {
        self.open_row.take().map(|row| row.first_line)
    }

    fn load_line(&mut self) -> Result<()> {
        let line = self.lines.next().transpose()?;
        if let Some(row) = &self.open_row {
            // Only an open quote makes the reader ask for a second line of one row.
            ensure!(
                line.is_some() && row.bytes < MAX_LINE_BYTES,
                "row {} opens a quote that is never closed; close or remove it",
                row.first_line.number
            );
        }
        let Some(line) = line else { return Ok(()) };
        let bytes = self.as_csv(&line.text);
        let row = self.open_row.get_or_insert(OpenRow { first_line: line, bytes: 0, delimiters: 0 });
        let delimiter = self.delimiter.sign();
        row.bytes += bytes.len();
        row.delimiters += bytes.iter().filter(|&&byte| byte == delimiter).count();
        ensure!(
            row.delimiters < MAX_COLUMNS,
            "row {} has more than {MAX_COLUMNS} cells; save so wide a matrix as .npy",
            row.first_line.number
        );
        self.unread = Cursor::new(bytes);
        Ok(())
    }

    fn as_csv(&self, line: &str) -> Vec<u8> {
        // MATLAB's rows end in a semicolon.
        let line = line
            .strip_suffix(';')
            .filter(|rest| !rest.contains(';') && rest.contains([' ', '.']))
            .unwrap_or(line);
        let mut bytes = line.as_bytes().to_vec();
        if self.delimiter == Delimiter::Space {
            // Any run of spaces and tabs separates two columns.
            for byte in bytes.iter_mut().filter(|byte| **byte == b'\t') {
                *byte = b' ';
            }
            bytes.dedup_by(|byte, previous| *byte == b' ' && *previous == b' ');
        }
        if self.open_row.is_none() && starts_as_comment(line) {
            // A stray quote in a comment must not swallow the rows below it.
            bytes.retain(|&byte| byte != b'"');
        }
        bytes.push(b'\n');
        bytes
    }
}

impl<L: Iterator<Item = Result<Line>>> Read for CsvInput<L> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            self.load_line().map_err(io::Error::other)?;
        }
        self.unread.read(buffer)
    }
}

//! The lines of a text file, read one at a time so that memory does not grow with the file.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};

use anyhow::{Result, ensure};
use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use telegpu_graph::Size;

use crate::foreign;

/// This is room for two million values with all their digits.
pub const MAX_LINE_BYTES: usize = 64 << 20;

#[derive(Clone)]
pub struct Line {
    /// Lines are counted from 1, as an editor counts them.
    pub number: u64,
    pub text: String,
}

/// Yields the lines that are not empty. A line may end in LF, CR LF or CR.
pub struct Lines<'a> {
    reader: BufReader<DecodeReaderBytes<&'a File, Vec<u8>>>,
    number: u64,
}

impl<'a> Lines<'a> {
    /// Starts at the top of the file, which is UTF-8 unless a byte order mark says otherwise.
    /// Numbers are ASCII in every code page, so only labels suffer where bytes are replaced.
    pub fn of(mut file: &'a File) -> Result<Self> {
        file.rewind()?;
        let decoded =
            DecodeReaderBytesBuilder::new().encoding(Some(encoding_rs::UTF_8)).bom_override(true).build(file);
        Ok(Self { reader: BufReader::new(decoded), number: 1 })
    }

    fn skip_line_ends(&mut self) -> Result<()> {
        // A CR ends a line of its own only if no LF follows.
        let mut returns = 0;
        loop {
            let buffer = self.reader.fill_buf()?;
            let length = buffer.iter().position(|&byte| !is_line_end(byte)).unwrap_or(buffer.len());
            if length == 0 {
                self.number += returns;
                return Ok(());
            }
            for &byte in &buffer[..length] {
                if byte == b'\n' {
                    self.number += 1;
                    returns = 0;
                } else {
                    returns += 1;
                }
            }
            self.reader.consume(length);
        }
    }

    fn read(&mut self) -> Result<Option<Line>> {
        self.skip_line_ends()?;
        let mut bytes = Vec::new();
        loop {
            let buffer = self.reader.fill_buf()?;
            let length = buffer.iter().position(|&byte| is_line_end(byte)).unwrap_or(buffer.len());
            if length == 0 {
                let text = String::from_utf8(bytes)?;
                return Ok((!text.is_empty()).then_some(Line { number: self.number, text }));
            }
            ensure!(!buffer[..length].contains(&0), "{}", foreign::UNKNOWN);
            ensure!(
                bytes.len() + length <= MAX_LINE_BYTES,
                "line {} is longer than {}; save so wide a matrix as .npy",
                self.number,
                Size(MAX_LINE_BYTES as u64)
            );
            bytes.extend_from_slice(&buffer[..length]);
            self.reader.consume(length);
        }
    }
}

impl Iterator for Lines<'_> {
    type Item = Result<Line>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read().transpose()
    }
}

fn is_line_end(byte: u8) -> bool {
    byte == b'\n' || byte == b'\r'
}

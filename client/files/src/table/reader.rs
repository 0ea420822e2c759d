//! Opens a text matrix, and reads its rows as often as they are needed.

use std::fs::File;

use anyhow::{Context, Result};

use super::csv_input::starts_as_comment;
use super::rows::{Row, Rows};
use crate::hints::{Answer, Delimiter, for_file};
use crate::lines::{Line, Lines};
use crate::request::Request;

const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;

/// A text file, with the delimiter that was given or guessed for it.
pub struct Table<'a> {
    file: &'a File,
    pub request: &'a Request<'a>,
    pub delimiter: Delimiter,
    pub is_delimiter_guessed: bool,
    pub comments: Option<Answer>,
}

/// Takes the first rows or lines. Of very long ones it takes only three.
pub fn take_sample<T>(items: impl Iterator<Item = Result<T>>, size: impl Fn(&T) -> usize) -> Result<Vec<T>> {
    let mut sample = Vec::new();
    let mut bytes = 0;
    for item in items.take(SAMPLE_ROWS) {
        let item = item?;
        bytes += size(&item);
        sample.push(item);
        if bytes > SAMPLE_BYTES && sample.len() >= 3 {
            break;
        }
    }
    Ok(sample)
}

impl<'a> Table<'a> {
    pub fn open(file: &'a File, request: &'a Request<'a>) -> Result<Self> {
        let comments = for_file(&request.hints.comments, request.path);
        let has_content = |Line { text, .. }: &Line| {
            text.contains(char::is_alphanumeric) && (comments == Some(Answer::No) || !starts_as_comment(text))
        };
        let lines = Lines::of(file)?.filter(|line| line.as_ref().map_or(true, has_content));
        let sample = take_sample(lines, |line| line.text.len())?;
        let first = sample.first().with_context(|| {
            format!(
                "it holds no numbers; save it again, or pass --comments={}=no if its rows start with # or %",
                request.path
            )
        })?;
        let given = for_file(&request.hints.delimiter, request.path).or(Delimiter::declared_in(&first.text));
        let delimiter =
            given.unwrap_or_else(|| Delimiter::of(&sample, for_file(&request.hints.decimal, request.path)));
        Ok(Self { file, request, delimiter, is_delimiter_guessed: given.is_none(), comments })
    }

    /// Reads the file from its top, without Excel's line that names the delimiter.
    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Row>>> {
        let is_declaration = |line: &Line| line.number == 1 && Delimiter::declared_in(&line.text).is_some();
        let lines = Lines::of(self.file)?.skip_while(move |line| line.as_ref().is_ok_and(is_declaration));
        Ok(Rows::new(lines, self.delimiter))
    }

    pub fn is_comment(&self, row: &Row) -> bool {
        self.comments != Some(Answer::No) && starts_as_comment(&row.line.text)
    }

    pub fn flag(&self, name: &str, value: &str) -> String {
        format!("--{name}={}={value}", self.request.path)
    }

    pub fn choice(&self, name: &str, one: &str, other: &str) -> String {
        format!("{} or {}", self.flag(name, one), self.flag(name, other))
    }
}

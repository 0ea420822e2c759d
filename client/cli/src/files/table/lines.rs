//! Cutting text into rows and cells.

use super::cell;
use crate::files::hints::{Decimal, Delimiter};

/// Lines that are looked at to tell the delimiter.
const SAMPLE: usize = 200;

pub type Cells<'a> = Vec<&'a str>;

impl Delimiter {
    fn sign(self) -> char {
        match self {
            Self::Comma => ',',
            Self::Semicolon => ';',
            Self::Tab => '\t',
            Self::Pipe => '|',
            Self::Space => ' ',
        }
    }

    /// From Excel's first line, such as `sep=;`.
    pub fn declared_in(line: &str) -> Option<Self> {
        let sign = line.trim_matches('"').strip_prefix("sep=")?.chars().next()?;
        [Self::Comma, Self::Semicolon, Self::Tab, Self::Pipe]
            .into_iter()
            .find(|delimiter| delimiter.sign() == sign)
    }

    /// The one that makes the most of the last lines into rows of values.
    pub fn of<'a>(lines: impl DoubleEndedIterator<Item = &'a str>, decimal: Option<Decimal>) -> Self {
        let mut sample = Vec::from_iter(lines.rev().take(SAMPLE));
        // Titles and headers, which may end in a number, get no say.
        sample.truncate(sample.len().div_ceil(2));
        let marks = decimal.map_or(vec![Decimal::Point, Decimal::Comma], |decimal| vec![decimal]);
        let is_number = |cell: &&str| {
            !cell.ends_with(',') && marks.iter().any(|&mark| cell::number(cell, mark).is_some())
        };
        let parts = |delimiter: Self, line: &str| match delimiter {
            Self::Space => delimiter.split(line).len() > 1,
            _ => delimiter.split(&format!("{line}x")).len() > 1,
        };
        let is_values = |delimiter: Self, line: &str| {
            let cells = delimiter.split(line);
            let mut values = cells
                .iter()
                .filter(|cell| !cell.is_empty())
                .skip_while(|cell| cell::is_label(cell))
                .peekable();
            values.peek().is_some() && values.all(is_number)
        };
        let score = |&delimiter: &Self| {
            let parted = sample.iter().filter(|line| parts(delimiter, line));
            let rows = parted.clone().filter(|line| is_values(delimiter, line)).count();
            // Where no row is good, one that parts the last at least lets its bad cell be named.
            (rows, sample.first().is_some_and(|last| parts(delimiter, last)) || delimiter == Self::Space)
        };
        let may_be_comma = decimal != Some(Decimal::Comma)
            || sample.iter().any(|line| line.contains("\",") || line.contains(",\""));
        // Of equals, the last wins.
        let candidates = [Self::Space, Self::Comma, Self::Pipe, Self::Tab, Self::Semicolon].into_iter();
        candidates
            .filter(|&delimiter| delimiter != Self::Comma || may_be_comma)
            .max_by_key(score)
            .unwrap_or(Self::Space)
    }

    /// Trimmed and unquoted, and without the empty ones at the end.
    pub fn split(self, line: &str) -> Cells<'_> {
        let mut cells: Cells = if line.contains('"') {
            self.split_quoted(line)
        } else if self == Self::Space {
            line.split([' ', '\t']).map(trim).filter(|cell| !cell.is_empty()).collect()
        } else {
            line.split(self.sign()).map(trim).collect()
        };
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        cells
    }

    /// A line at a time, unlike a CSV reader, so that a stray quote in a title cannot swallow the rows below.
    fn split_quoted(self, line: &str) -> Cells<'_> {
        let mut is_quoted = false;
        let ends_cell = |sign: char| {
            is_quoted ^= sign == '"';
            !is_quoted && (sign == self.sign() || (self == Self::Space && sign == '\t'))
        };
        let cells = line.split(ends_cell).map(trim).filter(|cell| self != Self::Space || !cell.is_empty());
        cells
            .map(|cell| cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).map_or(cell, trim))
            .collect()
    }
}

fn trim(cell: &str) -> &str {
    cell.trim_matches(|sign: char| sign.is_whitespace() || ['\u{FEFF}', '\u{200B}', '\u{1A}'].contains(&sign))
}

/// `numpy.savetxt`, Octave and MATLAB put their remarks behind these.
pub fn is_comment(line: &str) -> bool {
    let line = line.trim_start();
    line.starts_with(['#', '%'])
        && cell::is_label(line.split([',', ';', '\t', ' ', '|']).next().unwrap_or_default())
}

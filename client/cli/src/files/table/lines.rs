//! Cutting text into rows and cells.

use super::{Row, cell};
use crate::files::hints::{Decimal, Delimiter};

/// Lines that are looked at to tell the delimiter.
const SAMPLE: usize = 200;
const MAX_LINES_IN_CELL: usize = 8;

pub type Cells<'a> = Vec<&'a str>;

impl Delimiter {
    fn sign(self) -> char {
        match self {
            Self::Comma => ',',
            Self::Semicolon => ';',
            Self::Tab => '\t',
            Self::Pipe => '|',
            Self::Space => ' ',
            Self::None => '\0',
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
        let sample = Vec::from_iter(lines.rev().take(SAMPLE));
        let marks = decimal.map_or(vec![Decimal::Point, Decimal::Comma], |decimal| vec![decimal]);
        let is_number = |cell: &&str| {
            !cell.ends_with(',')
                && !cell.contains(' ')
                && marks.iter().any(|&mark| cell::number(cell, mark).is_some())
        };
        let is_values = |delimiter: Self, line: &str| {
            let cells = delimiter.split(line);
            let mut values = cells.iter().filter(|cell| !cell.is_empty() && !cell::is_label(cell)).peekable();
            delimiter.fields(line) > 1 && values.peek().is_some() && values.all(is_number)
        };
        let score = |&delimiter: &Self| {
            // Titles and headers, which may end in a number, only have a say where the lower half has none.
            let (lower, upper) = sample.split_at(sample.len().div_ceil(2));
            let [lower, upper] =
                [lower, upper].map(|lines| lines.iter().filter(|line| is_values(delimiter, line)).count());
            // Where no row is good, one that parts the last at least lets its bad cell be named.
            let parts_last = sample.first().is_some_and(|last| delimiter.fields(last) > 1);
            (
                lower,
                lower == 0 && parts_last && delimiter != Self::Space,
                if lower == 0 { upper } else { 0 },
                parts_last || delimiter == Self::Space,
            )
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

    /// How many cells it has, the empty ones at the end too.
    pub fn fields(self, line: &str) -> usize {
        if self == Self::Space { self.split(line).len() } else { self.split(&format!("{line}x")).len() }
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

/// A quoted cell may span a few lines. Unlike in a CSV reader, a stray quote cannot swallow the rows below.
pub fn rows(text: &str) -> Vec<Row<'_>> {
    let has_odd_quotes = |line: &str| line.matches('"').count() % 2 == 1;
    let (mut rows, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let mut lines = rest.split_inclusive('\n');
        let mut length = lines.next().map_or(0, str::len);
        let opens_cell = |quote: usize| quote == 0 || rest[..quote].ends_with([',', ';', '\t', '|']);
        if has_odd_quotes(&rest[..length]) && rest[..length].rfind('"').is_some_and(opens_cell) {
            let closing = lines.clone().take(MAX_LINES_IN_CELL).position(has_odd_quotes);
            length += lines.take(closing.map_or(0, |last| last + 1)).map(str::len).sum::<usize>();
        }
        let line = rest[..length].trim_end_matches('\n');
        // As MATLAB's rows end.
        let line = line
            .strip_suffix(';')
            .filter(|line| !line.contains(';') && line.contains([' ', '.']))
            .unwrap_or(line);
        rows.push(Row { number: rows.len() + 1, text: line });
        rest = &rest[length..];
    }
    rows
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

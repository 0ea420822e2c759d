//! Finding what parts a text matrix's columns.

use super::cell::{is_number, number};
use super::rows::{Row, Rows};
use crate::hints::{Decimal, Delimiter};
use crate::lines::Line;

impl Delimiter {
    pub(super) fn sign(self) -> u8 {
        match self {
            Self::Comma => b',',
            Self::Semicolon => b';',
            Self::Tab => b'\t',
            Self::Pipe => b'|',
            Self::Space => b' ',
            Self::None => 0,
        }
    }

    /// Reads Excel's first line, such as `sep=;`.
    pub(super) fn declared_in(line: &str) -> Option<Self> {
        let sign = line.trim_matches('"').strip_prefix("sep=")?.bytes().next()?;
        [Self::Comma, Self::Semicolon, Self::Tab, Self::Pipe]
            .into_iter()
            .find(|delimiter| delimiter.sign() == sign)
    }

    /// Picks the delimiter that cuts the most lines into single numbers.
    pub(super) fn of(sample: &[Line], decimal: Option<Decimal>) -> Self {
        let is_value = |cell: &str| {
            !cell.ends_with(',')
                && !cell.contains(' ')
                && decimal.map_or_else(|| is_number(cell), |decimal| number(cell, decimal).is_some())
        };
        let is_several_values = |cell: &str| {
            cell.split([' ', '\t', ',', ';', '|']).all(|part| part.is_empty() || is_number(part))
        };
        let holds_values = |row: &Row| {
            let is_well_cut = |cell: &str| is_value(cell) || cell.is_empty() || !is_several_values(cell);
            row.fields > 1 && row.cells.iter().any(is_value) && row.cells.iter().all(is_well_cut)
        };
        let score = |&delimiter: &Self| {
            let rows =
                Vec::from_iter(Rows::new(sample.iter().cloned().map(Ok), delimiter).map_while(Result::ok));
            let count_good = |rows: &[Row]| rows.iter().filter(|row| holds_values(row)).count();
            // The lower half counts first, since a title or a header may end in a number.
            let lower_half = &rows[rows.len() / 2..];
            // Where no row is good, a delimiter that parts the last one at least lets its bad cell be named.
            let parts_last = delimiter != Self::Space && rows.last().is_some_and(|row| row.fields > 1);
            (count_good(lower_half), parts_last, count_good(&rows), delimiter == Self::Space)
        };
        let may_be_comma = decimal != Some(Decimal::Comma)
            || sample.iter().any(|line| line.text.contains("\",") || line.text.contains(",\""));
        // Of delimiters with equal scores, the last wins.
        [Self::Space, Self::Comma, Self::Pipe, Self::Tab, Self::Semicolon]
            .into_iter()
            .filter(|&delimiter| delimiter != Self::Comma || may_be_comma)
            .max_by_key(score)
            .unwrap_or(Self::Space)
    }
}

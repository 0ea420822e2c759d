//! Columns of text for a terminal.

use telegpu_graph::printable;

pub fn table<'a>(
    heads: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Vec<String>>,
) -> Vec<String> {
    let rows = rows.map(|row| Vec::from_iter(row.iter().map(|cell| printable(cell))));
    let rows = Vec::from_iter([heads.into_iter().map(str::to_owned).collect()].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..rows[0].len()).map(width));
    let line = |row: &Vec<String>| {
        String::from_iter(row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}  ")))
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}

//! Columns of text for a terminal.

use std::io::Write;

use tabwriter::TabWriter;
use telegpu_graph::printable;

/// Gives the lines of a table, with the headings first.
pub fn table<'a>(
    headings: impl IntoIterator<Item = &'a str>,
    rows: impl Iterator<Item = Vec<String>>,
) -> Vec<String> {
    let mut aligned = TabWriter::new(Vec::new());
    for row in std::iter::once(headings.into_iter().map(str::to_owned).collect()).chain(rows) {
        let cells = Vec::from_iter(row.iter().map(|cell| printable(cell)));
        writeln!(aligned, "{}", cells.join("\t")).expect("writing to memory cannot fail");
    }
    let text = aligned.into_inner().expect("writing to memory cannot fail");
    String::from_utf8_lossy(&text).lines().map(|line| line.trim_end().to_owned()).collect()
}

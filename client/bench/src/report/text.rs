//! The report for a terminal.

use std::io::Write;

use anyhow::Result;
use tabwriter::TabWriter;
use telegpu_graph::printable;

use super::contents::Report;
use super::summary::Table;

/// The text has a table of seconds only up to this many. The other formats always have it.
const MAX_SECONDS: usize = 30;

pub fn render(report: &Report) -> Result<String> {
    let run = &report.headline;
    let name = (!run.name.is_empty()).then(|| ("run", run.name.clone()));
    let summary = [("server", report.server.clone())].into_iter().chain(name).chain(run.summary());
    let mut blocks: Vec<String> =
        vec![summary.map(|(heading, line)| format!("{heading:11} {}\n", printable(&line))).collect()];
    let seconds = (report.runs.is_empty() && (2..=MAX_SECONDS).contains(&run.seconds.len()))
        .then(|| run.seconds_table());
    for table in seconds.into_iter().chain([
        run.tokens_table(),
        run.mix_table(),
        report.runs_table(),
        report.changes_table(),
    ]) {
        if !table.rows.is_empty() {
            blocks.push(aligned(&table)?);
        }
    }
    blocks.extend(report.search_result().map(|result| result + "\n"));
    Ok(blocks.join("\n"))
}

fn aligned(table: &Table) -> Result<String> {
    let mut writer = TabWriter::new(Vec::new());
    writeln!(writer, "{}", table.headings.join("\t").to_uppercase())?;
    for row in &table.rows {
        writeln!(writer, "{}", Vec::from_iter(row.iter().map(|cell| printable(cell))).join("\t"))?;
    }
    let text = String::from_utf8(writer.into_inner()?)?;
    Ok(text.lines().map(|line| format!("{}\n", line.trim_end())).collect())
}

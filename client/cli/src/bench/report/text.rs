//! The report for a terminal.

use telegpu_graph::printable;

use super::Report;
use super::summary::Table;
use crate::table::table;

/// A longer run's seconds are left to the other forms.
const MAX_SECONDS: usize = 30;

pub fn render(report: &Report) -> String {
    let (run, mut blocks) = (&report.headline, Vec::new());
    let name = (!run.name.is_empty()).then(|| ("run", run.name.clone()));
    let summary = [("server", report.server.clone())].into_iter().chain(name).chain(run.summary());
    blocks.push(summary.map(|(heading, line)| format!("{heading:11} {}", printable(&line))).collect());
    let seconds = (report.runs.is_empty() && (2..=MAX_SECONDS).contains(&run.seconds.len()))
        .then(|| run.seconds_table());
    for Table { heads, rows } in seconds.into_iter().chain([run.tokens_table(), report.runs_table()]) {
        if !rows.is_empty() {
            let heads = Vec::from_iter(heads.iter().map(|head| head.to_uppercase()));
            blocks.push(table(heads.iter().map(String::as_str), rows.into_iter()));
        }
    }
    blocks.extend(report.search_result().map(|result| vec![result]));
    blocks.join(&String::new()).join("\n") + "\n"
}

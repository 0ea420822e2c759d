//! What `telegpu usage` prints: past usage as a table, CSV or JSON.

use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;
use serde_json::{Value, json};
use telegpu_client::diagnostics::{UsageHistory, UsageTotal};

use crate::table::table;

const GIB_HOUR: f64 = (1_u64 << 30) as f64 * 3600.0;

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    /// The start of the hour, in UTC.
    #[serde(skip_serializing_if = "Option::is_none")]
    hour: Option<String>,
    device_seconds: f64,
    memory_gib_hours: f64,
    parked_gib_hours: f64,
}

impl<'a> From<&'a UsageTotal> for Row<'a> {
    fn from(total: &'a UsageTotal) -> Self {
        // The formatter panics on a year that has more than four digits.
        let start = |seconds: u64| UNIX_EPOCH + Duration::from_secs(seconds.min(1 << 37));
        Self {
            name: &total.name,
            hour: total
                .hour_start_seconds
                .map(|seconds| humantime::format_rfc3339_seconds(start(seconds)).to_string()),
            device_seconds: total.device_seconds,
            memory_gib_hours: total.memory_byte_seconds / GIB_HOUR,
            parked_gib_hours: total.parked_byte_seconds / GIB_HOUR,
        }
    }
}

impl Row<'_> {
    fn cells(&self, decimals: usize) -> Vec<String> {
        let amounts = [self.device_seconds, self.memory_gib_hours, self.parked_gib_hours];
        let amounts = amounts.map(|amount| format!("{amount:.decimals$}"));
        [self.name.to_owned()].into_iter().chain(self.hour.clone()).chain(amounts).collect()
    }
}

fn rows(history: &UsageHistory) -> impl Iterator<Item = Row<'_>> {
    history.totals.iter().map(Row::from)
}

fn headings(all: [&str; 5], by_hour: bool) -> impl Iterator<Item = &str> {
    all.into_iter().filter(move |heading| by_hour || !heading.eq_ignore_ascii_case("hour"))
}

pub fn history_table(history: &UsageHistory, by_hour: bool) -> Vec<String> {
    let all = ["USER", "HOUR", "DEVICE SECONDS", "MEMORY GiB·h", "PARKED GiB·h"];
    table(headings(all, by_hour), rows(history).map(|row| row.cells(3)))
}

/// A user's name starts with a letter or a digit, so no spreadsheet takes a cell for a formula.
pub fn history_csv(history: &UsageHistory, by_hour: bool) -> std::io::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(headings(
        ["name", "hour", "device_seconds", "memory_gib_hours", "parked_gib_hours"],
        by_hour,
    ))?;
    rows(history).try_for_each(|row| writer.write_record(row.cells(9)))?;
    writer.into_inner().map_err(|failure| failure.into_error())
}

pub fn history_json(history: &UsageHistory) -> Value {
    json!({"users": Vec::from_iter(rows(history))})
}

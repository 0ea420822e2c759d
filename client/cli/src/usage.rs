//! `telegpu usage` prints what each user has used.

use std::io::Write;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use clap::Args;
use telegpu_graph::say;
use telegpu_reports::{history_csv, history_json, history_table};

use crate::remote::Remote;

#[derive(Args)]
pub struct Arguments {
    /// The start: a time ago, such as 12h or 30d, or a date in UTC, such as 2026-12, 2026-12-01 or 2026-12-01T09:00
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = parse_moment)]
    since: SystemTime,
    /// The end, likewise, which is not included. Both are rounded down to a whole hour. Without an end, the current hour counts too
    #[arg(long, value_name = "WHEN", value_parser = parse_moment)]
    until: Option<SystemTime>,
    /// Give a row for each user and hour, in UTC
    #[arg(long)]
    hourly: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn parse_moment(text: &str) -> Result<SystemTime> {
    if let Ok(ago) = humantime::parse_duration(text) {
        return Ok(SystemTime::now().checked_sub(ago).unwrap_or(UNIX_EPOCH));
    }
    let text = text.trim_end_matches('Z');
    let omitted = match text.len() {
        7 => "-01T00:00:00",
        10 => "T00:00:00",
        16 => ":00",
        _ => "",
    };
    humantime::parse_rfc3339_weak(&format!("{text}{omitted}")).context(
        "give a time ago, such as 30d, or a date in UTC, such as 2026-12, 2026-12-01 or 2026-12-01T09:00",
    )
}

/// Gives the start of the hour in which a moment falls.
fn hour_of(moment: SystemTime) -> String {
    let text = humantime::format_rfc3339_seconds(moment.max(UNIX_EPOCH)).to_string();
    format!("{}:00", &text[.."2026-12-01T09".len()])
}

pub async fn run(remote: &Remote, Arguments { since, until, hourly, csv, json }: Arguments) -> Result<()> {
    let start = hour_of(since);
    let end = until.map_or_else(|| "now".to_owned(), hour_of);
    ensure!(
        until.map_or(since <= SystemTime::now(), |until| start < hour_of(until)),
        "the period from {start} UTC to {end} is empty, since its end is not included; give an earlier --since or a later --until"
    );
    let history = remote.connection()?.usage_history(since, until, hourly).await?;
    say(format_args!("this is the usage from {start} UTC to {end}"));
    if !history.outlives_restarts {
        say("the server has no --state, so this is only what was used since it started");
    }
    if !history.has_all_users {
        say("this is your own usage; an admin sees everybody's");
    }
    let mut out = std::io::stdout();
    match (csv, json) {
        (true, _) => out.write_all(&history_csv(&history, hourly)?)?,
        (_, true) => writeln!(out, "{:#}", history_json(&history))?,
        _ => writeln!(out, "{}", history_table(&history, hourly).join("\n"))?,
    }
    Ok(())
}

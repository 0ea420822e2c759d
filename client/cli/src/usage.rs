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
    /// The start: a time ago, such as 12h or 30d, or a date in UTC, such as 2026-12-01 or 2026-12-01T09:00:00
    #[arg(long, value_name = "WHEN", default_value = "7d", value_parser = parse_moment)]
    since: SystemTime,
    /// The end, likewise, which is not included. Both are rounded down to a whole hour [default: now]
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
    let midnight = if text.contains(':') { "" } else { "T00:00:00" };
    humantime::parse_rfc3339_weak(&format!("{text}{midnight}"))
        .context("give a time ago, such as 30d, or a date in UTC, such as 2026-12-01 or 2026-12-01T09:00:00")
}

pub async fn run(remote: &Remote, Arguments { since, until, hourly, csv, json }: Arguments) -> Result<()> {
    ensure!(
        until.is_none_or(|until| since < until),
        "--until is not later than --since, which is 7d ago by default; give an earlier --since"
    );
    let history = remote.connection()?.usage_history(since, until, hourly).await?;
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

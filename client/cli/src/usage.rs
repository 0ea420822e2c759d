//! `telegpu usage` prints what each user has used.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use telegpu_graph::say;
use telegpu_reports::{history_csv, history_json, history_table};

use crate::remote::Remote;

#[derive(Args)]
pub struct Arguments {
    /// How far to look back, such as 12h or 30d. The hour in which that falls counts whole
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = humantime::parse_duration)]
    since: Duration,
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

pub async fn run(remote: &Remote, Arguments { since, hourly, csv, json }: Arguments) -> Result<()> {
    let history = remote.connection()?.usage_history(since, hourly).await?;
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

//! `telegpu top`, and ending a lease that it shows.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use console::Term;
use telegpu_graph::{printable, say};
use telegpu_reports::{UsageSample, usage_json, usage_tables};

use crate::remote::Remote;

const FIRST_PERIOD: Duration = Duration::from_millis(250);
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// Print one sample as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Subcommand)]
pub enum LeaseCommand {
    /// End a lease, by the number that `telegpu top` shows. Only an admin may end another user's
    End { number: u64 },
}

pub async fn lease(remote: &Remote, LeaseCommand::End { number }: LeaseCommand) -> Result<()> {
    remote.connection()?.end_lease(number).await?;
    say(format_args!("ended lease {number}"));
    Ok(())
}

pub async fn run(remote: &Remote, Arguments { json }: Arguments) -> Result<()> {
    let connection = remote.connection()?;
    let terminal = Term::stdout();
    let mut earlier = UsageSample::take(&connection, remote.device).await?;
    tokio::time::sleep(FIRST_PERIOD).await;
    if json {
        let sample = UsageSample::take(&connection, remote.device).await?;
        return Ok(writeln!(std::io::stdout(), "{:#}", usage_json(&earlier, &sample))?);
    }
    loop {
        let lines = match UsageSample::take(&connection, remote.device).await {
            Ok(sample) => {
                let lines = usage_tables(connection.address(), &earlier, &sample);
                earlier = sample;
                lines
            }
            // On a terminal the error is only shown, so that the tables come back with the server.
            Err(error) if terminal.is_term() => vec![printable(&error.to_string())],
            Err(error) => return Err(error.into()),
        };
        if !terminal.is_term() {
            return Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?);
        }
        draw(&terminal, &lines)?;
        tokio::time::sleep(PERIOD).await;
    }
}

/// Drawing changes no mode of the terminal, so Ctrl-C leaves nothing to restore.
fn draw(terminal: &Term, lines: &[String]) -> std::io::Result<()> {
    let (rows, columns) = terminal.size();
    let (shown, hidden) = lines.split_at(lines.len().min(usize::from(rows).saturating_sub(2).max(1)));
    let more = (!hidden.is_empty())
        .then(|| format!("… {} more lines; `telegpu top | less` shows all", hidden.len()));
    let cut =
        shown.iter().chain(&more).map(|line| console::truncate_str(line, columns.into(), "…") + "\x1b[K\n");
    terminal.write_str(&format!("\x1b[H{}\x1b[J", String::from_iter(cut)))
}

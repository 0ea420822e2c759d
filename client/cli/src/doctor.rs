//! `telegpu doctor`.

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use telegpu_reports::doctor::{Link, Report};

use crate::remote::Remote;

#[derive(Args)]
pub struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let connection = remote.connection()?;
    let credentials = remote.login()?.credentials;
    let measure_link = remote.with_lease(false, async |gpu| Ok(Link::measure(gpu).await));
    let report = Report::examine(&connection, &credentials, remote.device, measure_link).await;
    let text = if arguments.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.text() };
    let printed = std::io::stdout().write_all(text.as_bytes());
    ensure!(!report.has_errors(), "something does not work; see the findings");
    Ok(printed?)
}

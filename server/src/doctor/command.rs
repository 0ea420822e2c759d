//! `telegpud doctor` examines this machine, and prints what it finds.

use std::io::Write;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use telegpu_doctor::{Survey, rules};
use telegpu_ipc::messages::BackendKind;
use telegpu_proto::v1::Finding;
use telegpu_reports::{findings_text, machine_text};

use super::report;
use crate::config::Libraries;

/// The time limit for each stage of a probe. It is short, since somebody is waiting at a terminal.
pub const PROBE_LIMIT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also test free memory, measure bandwidth and sustained GEMMs, and make a handle in each optional library
    #[arg(long)]
    full: bool,
    #[command(flatten)]
    libraries: Libraries,
}

pub async fn run(arguments: Arguments) -> Result<()> {
    let mut survey = Survey::essentials(&arguments.libraries.survey_options(), PROBE_LIMIT).await;
    survey.widen().await;
    if rules::driver::blocker(&survey.facts).is_some_and(|finding| !finding.is_error()) {
        survey.test(BackendKind::Cpu, &[0], arguments.full, |_| None).await;
    } else {
        let devices = Vec::from_iter(survey.facts.cards().map(|(index, _)| index));
        survey.test(BackendKind::Cuda, &devices, arguments.full, |_| None).await;
        if arguments.full {
            survey.make_handles().await;
        }
    }

    let machine = report::of(&survey.facts);
    let findings = report::findings(rules::findings(&survey.facts));
    let text = if arguments.json {
        let mut document = serde_json::to_value(machine)?;
        document["findings"] = serde_json::to_value(&findings)?;
        serde_json::to_string_pretty(&document)? + "\n"
    } else {
        machine_text(&machine) + &findings_text(&findings)
    };
    let printed = std::io::stdout().write_all(text.as_bytes());
    ensure!(!findings.iter().any(Finding::is_error), "something does not work; see the findings");
    Ok(printed
        .or_else(|error| if error.kind() == std::io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })?)
}

//! Where the report goes.

use std::io::{ErrorKind, Write};
use std::path::Path;

use anyhow::{Result, bail};
use clap::Args;
use telegpu_files::{AtomicFile, UsageError, note};

use super::contents::Report;
use super::{csv, html, text};

#[derive(Args)]
#[command(next_help_heading = "Report")]
pub struct OutputFlags {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// Also write a .html, .json or .csv file. It may be given several times
    #[arg(short, long = "output", value_name = "OUT")]
    outputs: Vec<String>,
}

#[derive(Clone, Copy)]
enum Format {
    Text,
    Json,
    Csv,
    Html,
}

impl Format {
    fn of_file(name: &str) -> Result<Self> {
        match Path::new(name).extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("json") => Ok(Self::Json),
            Some("csv") => Ok(Self::Csv),
            Some("html" | "htm") => Ok(Self::Html),
            _ => bail!(UsageError(format!("{name} must end in .html, .json or .csv"))),
        }
    }

    fn render(self, report: &Report) -> Result<String> {
        match self {
            Self::Text => text::render(report),
            Self::Json => Ok(serde_json::to_string_pretty(report)? + "\n"),
            Self::Csv => csv::render(report),
            Self::Html => html::render(report),
        }
    }
}

pub struct Outputs {
    printed: Format,
    files: Vec<(Format, AtomicFile)>,
}

impl OutputFlags {
    pub fn prepare(&self) -> Result<Outputs> {
        let files = self.outputs.iter().map(|name| Ok((Format::of_file(name)?, AtomicFile::prepare(name)?)));
        let printed = match (self.json, self.csv) {
            (true, _) => Format::Json,
            (_, true) => Format::Csv,
            _ => Format::Text,
        };
        Ok(Outputs { printed, files: files.collect::<Result<_>>()? })
    }
}

impl Outputs {
    /// Refuses to replace a file that the run reads.
    pub fn refuse_overwriting(&self, source: &str) -> Result<()> {
        self.files.iter().try_for_each(|(_, file)| file.refuse_overwriting(source))
    }

    /// Writes every output, even if an earlier one fails, and gives the first error.
    pub fn write(&self, report: &Report) -> Result<()> {
        let files = self
            .files
            .iter()
            .map(|(format, file)| file.write(|file| Ok(file.write_all(format.render(report)?.as_bytes())?)));
        let mut outcomes = Vec::from_iter(files);
        match std::io::stdout().write_all(self.printed.render(report)?.as_bytes()) {
            // A reader that has seen enough must not hide a missed threshold.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            printed => outcomes.push(printed.map_err(Into::into)),
        }
        for remark in &report.headline.notes {
            note(remark);
        }
        outcomes.into_iter().collect()
    }
}

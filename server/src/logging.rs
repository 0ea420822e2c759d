//! Sets up the log on stderr.

use clap::{Args, ValueEnum};
use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

const BUFFERED_LINES: usize = 4096;

#[derive(Args, Clone, Copy, Debug)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// Lines for people, or a JSON object on each
    #[arg(long, value_enum, default_value_t = Format::Text)]
    log_format: Format,
    /// error, warn, info, or debug, which adds a line for every call
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: Level,
}

#[derive(ValueEnum, Clone, Copy, Debug)]
enum Format {
    Text,
    Json,
}

impl Logging {
    /// Starts the log. A reader who falls behind loses lines, and never holds up the server. Dropping the
    /// guard writes the rest.
    pub fn start(self) -> WorkerGuard {
        use tracing_subscriber::filter::Targets;
        use tracing_subscriber::prelude::*;
        let (writer, guard) =
            NonBlockingBuilder::default().buffered_lines_limit(BUFFERED_LINES).finish(std::io::stderr());
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(writer)
            .with_target(false)
            .log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        // Only telegpu's own lines are logged, since those of the HTTP/2 library could show a token.
        tracing_subscriber::registry()
            .with(lines)
            .with(Targets::new().with_target("telegpu", self.log_level))
            .init();
        guard
    }
}

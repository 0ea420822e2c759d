//! Sets up the log on stderr.

use std::fmt::Debug;
use std::sync::mpsc;
use std::time::Duration;

use clap::{Args, ValueEnum};
use telegpu_runtime::logging::has_room;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

const BUFFERED_LINES: usize = 4096;
const LONGEST_WRITE: Duration = Duration::from_secs(1);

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
    pub fn start(self) -> LogGuard {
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
            .with(lines.with_filter(Targets::new().with_target("telegpu", self.log_level)))
            .with(BadAuthority.with_filter(Targets::new().with_target("h2::server", Level::DEBUG)))
            .init();
        LogGuard(Some(guard))
    }
}

pub struct LogGuard(Option<WorkerGuard>);

impl Drop for LogGuard {
    fn drop(&mut self) {
        let guard = self.0.take();
        write_briefly(|| drop(guard));
    }
}

/// Runs a write to stdout or stderr, and leaves it behind if it blocks, as it does on a pipe that nobody empties.
pub fn write_briefly(write: impl FnOnce() + Send + 'static) {
    let (done, is_done) = mpsc::channel();
    let _ = std::thread::Builder::new().spawn(move || {
        write();
        done.send(())
    });
    let _ = is_done.recv_timeout(LONGEST_WRITE);
}

/// Explains a call that the HTTP/2 library resets before telegpu sees it. The library's log is the only sign of one.
struct BadAuthority;

impl<S: Subscriber> Layer<S> for BadAuthority {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut is_about_authority = false;
        event.record(&mut |_: &Field, value: &dyn Debug| {
            is_about_authority |= format!("{value:?}").contains("malformed authority");
        });
        if is_about_authority && has_room() {
            tracing::warn!(
                "a call was reset, since its :authority is not one HOST:PORT. A gRPC client with a list of \
                 addresses must set the channel option grpc.default_authority"
            );
        }
    }
}

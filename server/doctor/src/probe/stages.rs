//! Reports a probe's progress on stdout.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use telegpu_cuda::probe;
use telegpu_graph::Result;

use super::messages::{Event, Stage, Verdict};

pub fn tell(event: Event) {
    // The event starts a new line, in case a library has printed something without ending its own.
    let _ = writeln!(io::stdout(), "\n{}", serde_json::to_string(&event).unwrap_or_default());
}

/// Times `work`, which may leave a detail, and reports how it went.
pub fn stage<T>(name: &str, work: impl FnOnce(&mut String) -> Result<T>) -> Option<T> {
    tell(Event::Began(name.to_owned()));
    probe::take_driver_status();
    let start = Instant::now();
    let mut detail = String::new();
    let outcome = work(&mut detail);
    let (verdict, detail) = match &outcome {
        Ok(_) => (Verdict::Passed, detail),
        Err(error) => (Verdict::Failed(error.reason(), probe::take_driver_status()), error.to_string()),
    };
    tell(Event::Ended(Stage { name: name.to_owned(), verdict, detail, time: start.elapsed() }));
    outcome.ok()
}

pub fn skip(name: &str, why: &str) {
    let name = name.to_owned();
    let detail = why.to_owned();
    tell(Event::Ended(Stage { name, verdict: Verdict::Skipped, detail, time: Duration::ZERO }));
}

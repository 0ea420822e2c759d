//! The process that examines one thing for the doctor: a request as a line of JSON on stdin, and events
//! on stdout as they happen, so that the doctor knows how far it came if it crashes or hangs.

mod self_test;
mod stress;

use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};
use telegpu_cuda::libraries::{Library, Selection};
use telegpu_cuda::probe;
pub use telegpu_cuda::probe::{CardFacts, DriverFacts, LibraryFacts, NvmlFacts, NvmlFailure, Telemetry};
use telegpu_graph::{Reason, Result};

use crate::messages::BackendKind;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Probe {
    /// With the cards that ended earlier probes, and how.
    Driver(PathBuf, Vec<(u32, String)>),
    Library {
        library: Library,
        path: PathBuf,
        partner: Option<PathBuf>,
    },
    Nvml(PathBuf),
    SelfTest(SelfTest),
    Handle {
        library: Library,
        path: PathBuf,
        libraries: Selection,
        device: u32,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SelfTest {
    pub backend: BackendKind,
    pub libraries: Selection,
    pub device: u32,
    pub is_full: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Began(String),
    Ended(Stage),
    Driver(DriverFacts),
    Library(LibraryFacts),
    Nvml(NvmlFacts),
    /// Free and total bytes.
    Memory(u64, u64),
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub verdict: Verdict,
    /// What was measured, or why it failed or was skipped.
    pub detail: String,
    pub time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Skipped,
    /// With the number of the driver's error, if there was one.
    Failed(Reason, Option<u32>),
}

pub fn probe_main() -> io::Result<()> {
    let mut request = String::new();
    io::stdin().lock().read_line(&mut request)?;
    // Stdin closes when the doctor has gone, and nobody else would end a probe that hangs.
    std::thread::spawn(|| {
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        kill_process(getpid(), Signal::KILL)
    });
    let begin = |step: &str| tell(Event::Began(step.to_owned()));
    match serde_json::from_str(&request)? {
        Probe::Driver(path, shunned) => tell(Event::Driver(probe::examine_driver(&path, &shunned, begin))),
        Probe::Library { library, path, partner } => {
            tell(Event::Library(probe::examine_library(library, &path, partner.as_deref())))
        }
        Probe::Nvml(path) => tell(Event::Nvml(probe::examine_nvml(&path))),
        Probe::SelfTest(request) => self_test::run(&request),
        Probe::Handle { library, path, libraries, device } => {
            stage("handle", |_| probe::make_handle(library, &path, &libraries, device));
        }
    }
    tell(Event::Done);
    Ok(())
}

fn tell(event: Event) {
    // On a line of its own, whatever a library has printed.
    let _ = writeln!(io::stdout(), "\n{}", serde_json::to_string(&event).unwrap_or_default());
}

/// Times `work`, which may leave a detail, and reports how it went.
fn stage<T>(name: &str, work: impl FnOnce(&mut String) -> Result<T>) -> Option<T> {
    tell(Event::Began(name.to_owned()));
    probe::take_driver_status();
    let (start, mut detail) = (Instant::now(), String::new());
    let outcome = work(&mut detail);
    let (verdict, detail) = match &outcome {
        Ok(_) => (Verdict::Passed, detail),
        Err(error) => (Verdict::Failed(error.reason(), probe::take_driver_status()), error.to_string()),
    };
    tell(Event::Ended(Stage { name: name.to_owned(), verdict, detail, time: start.elapsed() }));
    outcome.ok()
}

fn skip(name: &str, why: &str) {
    let (name, detail) = (name.to_owned(), why.to_owned());
    tell(Event::Ended(Stage { name, verdict: Verdict::Skipped, detail, time: Duration::ZERO }));
}

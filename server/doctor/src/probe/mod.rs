//! The process that examines one thing for the doctor: a request as a line of JSON on stdin, and events
//! on stdout as they happen, so that the doctor knows how far it came if it crashes or hangs.

mod messages;
mod samples;
mod self_test;
mod stages;
mod stress;

use std::io::{self, BufRead};

use rustix::process::{Signal, getpid, kill_process};
use telegpu_compiler::Backend;
use telegpu_cuda::probe;

pub use messages::{Event, Probe, SelfTest, Stage, Verdict};
pub use telegpu_cuda::probe::{CardFacts, DriverFacts, LibraryFacts, NvmlFacts, NvmlFailure, Telemetry};

use stages::{stage, tell};

/// Runs the probe that stdin asks for. `cpu` makes the back end that a machine without a GPU is tested on.
pub fn main<B: Backend>(cpu: fn() -> B) -> io::Result<()> {
    let mut request = String::new();
    io::stdin().lock().read_line(&mut request)?;
    // Stdin closes when the doctor has gone, and nobody else would end a probe that hangs.
    std::thread::spawn(|| {
        drop(io::copy(&mut io::stdin(), &mut io::sink()));
        kill_process(getpid(), Signal::KILL)
    });
    let begin = |step: &str| tell(Event::Began(step.to_owned()));
    match serde_json::from_str(&request)? {
        Probe::Driver(path, skipped_cards) => {
            tell(Event::Driver(probe::examine_driver(&path, &skipped_cards, begin)))
        }
        Probe::Library { library, path, partner } => {
            tell(Event::Library(probe::examine_library(library, &path, partner.as_deref())))
        }
        Probe::Nvml(path) => tell(Event::Nvml(probe::examine_nvml(&path))),
        Probe::SelfTest(request) => self_test::run(&request, cpu),
        Probe::Handle { library, path, libraries, device } => {
            stage("handle", |_| probe::make_handle(library, &path, &libraries, device));
        }
    }
    tell(Event::Done);
    Ok(())
}

//! What the doctor asks of a probe, and what it hears back.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use telegpu_cuda::libraries::{Library, Selection};
use telegpu_cuda::probe::{DriverFacts, LibraryFacts, NvmlFacts};
use telegpu_graph::Reason;
use telegpu_ipc::messages::BackendKind;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Probe {
    /// Examines the driver at this path. The list has the cards to skip, each with how it ended an earlier probe.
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
    /// The device's free and total memory, in bytes.
    Memory(u64, u64),
    Done,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stage {
    pub name: String,
    pub verdict: Verdict,
    /// What the stage measured, or why it failed or was skipped.
    pub detail: String,
    pub time: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Skipped,
    /// The stage failed for this reason, with the driver's error number if there was one.
    Failed(Reason, Option<u32>),
}

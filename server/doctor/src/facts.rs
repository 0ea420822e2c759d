//! All that is known about a machine, as plain data.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use telegpu_cuda::libraries::{Inventory, Library, LibraryFile, Selection, Version};

use super::host::Host;
use crate::probe::{CardFacts, DriverFacts, LibraryFacts, NvmlFacts, Stage, Telemetry};

/// How a probe crashed or hung before it could answer.
#[derive(Clone, Debug)]
pub struct ProbeFailure {
    pub step: String,
    pub time: Duration,
    /// How the probe's process ended, or `None` if it hung and had to be killed.
    pub exit: Option<String>,
}

pub type Probed<T> = Result<T, ProbeFailure>;

#[derive(Clone, Debug, Default)]
pub struct Trial {
    pub stages: Vec<Stage>,
    /// The device's free and total memory, in bytes.
    pub memory: Option<(u64, u64)>,
    pub probe_failure: Option<ProbeFailure>,
}

#[derive(Clone, Debug, Default)]
pub struct Facts {
    pub host: Host,
    pub configured: Option<PathBuf>,
    pub inventory: Inventory,
    pub selection: Selection,
    /// Whether `--no-cublaslt` turned cuBLASLt off.
    pub is_cublaslt_off: bool,
    /// Whether `--no-cudnn` turned cuDNN off.
    pub is_cudnn_off: bool,
    pub driver: Option<Probed<DriverFacts>>,
    /// What probing each library found, by the file's path. A starting server probes only those that it needs.
    pub libraries: BTreeMap<PathBuf, Probed<LibraryFacts>>,
    pub nvml: Option<Probed<NvmlFacts>>,
    /// Whether the optional libraries and NVML were examined too.
    pub is_wide: bool,
    /// The devices on which this process has workers.
    pub served: Vec<u32>,
    /// The results of the self-tests, by device number.
    pub self_tests: BTreeMap<u32, Trial>,
    pub handles: BTreeMap<Library, Trial>,
}

impl Facts {
    pub fn driver(&self) -> Option<&DriverFacts> {
        self.driver.as_ref()?.as_ref().ok()
    }

    pub fn driver_cuda(&self) -> Option<&Version> {
        self.driver()?.cuda.as_ref()
    }

    /// Returns the driver's release, such as 550.54.15.
    pub fn driver_release(&self) -> Option<Version> {
        let named =
            self.used(Library::Driver).map(LibraryFile::named_version).filter(|version| version.0.len() > 1);
        let reported = self.nvml().and_then(|nvml| Version::parse(nvml.driver_version.as_ref()?));
        // Under WSL the file is libcuda.so.1.1, whatever the driver.
        named.filter(|version| version.major() > Some(1)).or(reported)
    }

    pub fn cards(&self) -> impl Iterator<Item = (u32, &Result<CardFacts, String>)> {
        (0..).zip(self.driver().into_iter().flat_map(|driver| &driver.cards))
    }

    pub fn nvml(&self) -> Option<&NvmlFacts> {
        self.nvml.as_ref()?.as_ref().ok()
    }

    /// Finds a card's telemetry by its UUID, since NVML and CUDA number cards differently.
    pub fn telemetry(&self, card: &CardFacts) -> Option<&Telemetry> {
        self.nvml()?.cards.iter().find(|telemetry| telemetry.uuid == card.uuid)
    }

    /// Returns the copy of a library that the server loads, or that another program would.
    pub fn used(&self, library: Library) -> Option<&LibraryFile> {
        let chosen = match library {
            Library::Cublas => &self.selection.cublas,
            Library::CublasLt => &self.selection.cublaslt,
            Library::Nvrtc => &self.selection.nvrtc,
            Library::Cudnn if self.selection.cudnn.is_some() => &self.selection.cudnn,
            _ => return self.inventory.of(library).next(),
        };
        self.inventory.of(library).find(|file| Some(&file.path) == chosen.as_ref())
    }

    pub fn examined(&self, path: &Path) -> Option<&LibraryFacts> {
        self.libraries.get(path)?.as_ref().ok()
    }

    pub fn of_used(&self, library: Library) -> Option<&LibraryFacts> {
        self.examined(&self.used(library)?.path)
    }

    /// Returns the version that the library reports, or else the one in its file's name.
    pub fn version(&self, file: &LibraryFile) -> Version {
        let said = self.examined(&file.path).map(|facts| facts.version.clone());
        said.filter(|version| version.major().is_some()).unwrap_or_else(|| file.named_version())
    }

    /// Describes a library's file, as in "12.4.5 at /usr/lib/libcublas.so.12".
    pub fn identify(&self, file: &LibraryFile) -> String {
        format!("{} at {}", self.version(file), file.path.display())
    }

    /// Returns why the chosen copy of a library is unusable, as the end of a sentence that starts with its name.
    pub fn defect(&self, library: Library) -> Option<String> {
        let Some(file) = self.used(library) else { return Some("was not found".to_owned()) };
        self.defect_of(file)
    }

    pub fn defect_of(&self, file: &LibraryFile) -> Option<String> {
        match self.libraries.get(&file.path)? {
            Err(probe_failure) => Some(format!("at {} {probe_failure}", file.path.display())),
            Ok(LibraryFacts { load_error: Some(error), .. }) => Some(format!("at {error}")),
            Ok(facts) if !facts.missing.is_empty() => {
                Some(format!("{} lacks {}", self.identify(file), few(&facts.missing)))
            }
            Ok(_) => None,
        }
    }

    /// Returns the library that runs the GEMMs.
    pub fn blas(&self) -> Library {
        if self.selection.skips_cublaslt { Library::Cublas } else { Library::CublasLt }
    }
}

impl std::fmt::Display for ProbeFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.exit {
            Some(exit) => write!(f, "crashed ({exit})"),
            None => write!(f, "gave no answer in {:.1?}", self.time),
        }
    }
}

/// Joins the first few names of a list that may be long, and counts the rest.
pub fn few(names: &[String]) -> String {
    const SHOWN: usize = 3;
    match names.split_at_checked(SHOWN).filter(|(_, rest)| !rest.is_empty()) {
        Some((first, rest)) => format!("{} and {} more", first.join(", "), rest.len()),
        None => names.join(", "),
    }
}

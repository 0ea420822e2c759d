//! Chooses a starting server's back end from the doctor's findings, and explains the devices that fail.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use telegpu_cuda::libraries::{Library, Selection};
use telegpu_doctor::probe::Telemetry;
use telegpu_doctor::{Code, Finding, Severity, Survey, rules};
use telegpu_ipc::START_LIMIT;
use telegpu_ipc::messages::BackendKind;
use tokio::sync::Mutex;

use crate::config::{BackendChoice, Config};

pub const USE_THE_CPU: &str =
    "`telegpud doctor` tells more. To compute on the CPU instead, pass --backend cpu";

pub struct Diagnosis {
    pub backend: BackendKind,
    pub findings: Vec<Finding>,
    /// The devices that did not work when the server started, with the cause.
    pub left_out: BTreeMap<u32, Finding>,
    survey: Survey,
    telemetry: Mutex<Option<(Instant, Vec<Telemetry>)>>,
}

pub async fn choose_backend(config: &Config) -> Result<Diagnosis> {
    let on_cpu = |survey, why: &str, remedy| {
        let finding =
            Code::CPU_BACKEND.info(format!("the server computes on the CPU, because {why}"), remedy);
        tracing::info!("{finding}");
        Ok(Diagnosis {
            backend: BackendKind::Cpu,
            findings: vec![finding],
            survey,
            left_out: BTreeMap::new(),
            telemetry: Mutex::default(),
        })
    };
    if config.backend == BackendChoice::Cpu {
        let survey = Survey::of_files(&config.libraries.survey_options(), START_LIMIT);
        return on_cpu(
            survey,
            "it was started with --backend cpu",
            "To use a GPU, start it without that flag",
        );
    }
    let mut survey = Survey::essentials(&config.libraries.survey_options(), START_LIMIT).await;
    match rules::blockers(&survey.facts).first() {
        None => {}
        Some(absence) if !absence.is_error() && config.backend == BackendChoice::Auto => {
            return on_cpu(
                survey,
                "its machine has no NVIDIA card or driver",
                "For a GPU's speed, run it on a machine with one",
            );
        }
        Some(absence) if Code::NO_NVIDIA.names(absence) => {
            bail!("NO_NVIDIA: this machine has no NVIDIA card or driver. {}. {USE_THE_CPU}", absence.remedy)
        }
        Some(_) => {
            survey.read_telemetry().await;
            bail!("{}. {USE_THE_CPU}", rules::blockers(&survey.facts)[0]);
        }
    }
    // Findings about an unusable device are held back here. They are reported when the device is left out, if
    // it was wanted at all.
    let unfit = Vec::from_iter(
        survey.facts.cards().filter_map(|(index, _)| rules::device::unfitness(&survey.facts, index)),
    );
    let findings =
        Vec::from_iter(rules::findings(&survey.facts).into_iter().filter(|finding| !unfit.contains(finding)));
    for finding in findings.iter().filter(|finding| finding.severity != Severity::Info) {
        tracing::warn!("{}", telegpu_graph::printable(&finding.to_string()));
    }
    Ok(Diagnosis {
        backend: BackendKind::Cuda,
        findings,
        survey,
        left_out: BTreeMap::new(),
        telemetry: Mutex::default(),
    })
}

impl Diagnosis {
    /// Returns how many devices there are.
    pub fn devices(&self) -> u32 {
        if self.backend == BackendKind::Cuda { self.survey.facts.cards().count() as u32 } else { 1 }
    }

    pub fn selection(&self) -> Selection {
        self.survey.facts.selection.clone()
    }

    /// Returns the name and the version of each library that the server uses.
    pub fn libraries(&self) -> Vec<(String, String)> {
        let facts = &self.survey.facts;
        let Some(driver) = facts.driver_cuda() else {
            return vec![("gemm".to_owned(), "built in".to_owned())];
        };
        let loaded = [facts.blas(), Library::Nvrtc]
            .into_iter()
            .filter_map(|library| Some((library.name(), &facts.of_used(library)?.version)));
        [("CUDA driver", driver)]
            .into_iter()
            .chain(loaded)
            .map(|(name, version)| (name.to_owned(), version.to_string()))
            .collect()
    }

    /// Returns NVML's figures, at most a few seconds old. There are none if it does not answer in time for a scrape.
    pub async fn telemetry(&self) -> Vec<Telemetry> {
        const FRESH_FOR: Duration = Duration::from_secs(4);
        let mut latest = self.telemetry.lock().await;
        if self.backend == BackendKind::Cuda
            && latest.as_ref().is_none_or(|(read, _)| read.elapsed() > FRESH_FOR)
        {
            let answer = tokio::time::timeout(FRESH_FOR, self.survey.ask_nvml()).await.ok().flatten();
            *latest = Some((Instant::now(), answer.and_then(Result::ok).unwrap_or_default().cards));
        }
        latest.iter().flat_map(|(_, cards)| cards.clone()).collect()
    }

    /// Returns why a device cannot work, if that is known without starting a worker on it.
    pub fn unfitness(&self, device: u32) -> Option<Finding> {
        rules::device::unfitness(&self.survey.facts, device)
    }

    /// Runs the self-test on devices whose workers failed, and returns the cause for each where it finds one.
    pub async fn explain(&mut self, devices: &[u32]) -> Vec<Option<Finding>> {
        if self.backend == BackendKind::Cuda {
            self.survey.read_telemetry().await;
        }
        self.survey.test(self.backend, devices, false, |_| None).await;
        let cause = |&device: &u32| {
            self.unfitness(device).or_else(|| rules::device::failure(&self.survey.facts, device))
        };
        devices.iter().map(cause).collect()
    }
}

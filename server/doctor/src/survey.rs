//! Gathers the facts about a machine, by searching its files and running probes.

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::{OptionFuture, join_all};
use telegpu_cuda::libraries::{Inventory, Library, LibraryFile, Selection, Surroundings};
use telegpu_ipc::messages::BackendKind;

use super::host::Host;
use super::prober::Prober;
use super::rules;
use crate::facts::{Facts, Probed, Trial};
use crate::probe::{DriverFacts, Event, NvmlFacts, Probe, SelfTest, Stage, Verdict};

const NEEDED: [Library; 3] = [Library::Cublas, Library::CublasLt, Library::Nvrtc];
/// How many other copies of a library are loaded to learn their versions.
const OTHER_COPIES: usize = 4;

/// The settings that decide which libraries are examined, and for how long.
#[derive(Clone)]
pub struct SurveyOptions {
    /// Libraries in this folder come before any others.
    pub libs: Option<PathBuf>,
    pub no_cublaslt: bool,
    pub no_cudnn: bool,
    pub compile_target: Option<i32>,
    pub probe_timeout: Option<Duration>,
}

pub struct Survey {
    pub facts: Facts,
    prober: Prober,
}

impl Survey {
    /// Surveys the machine's files, without loading any library. `limit` is the time limit for later probes,
    /// unless the options name another.
    pub fn of_files(options: &SurveyOptions, limit: Duration) -> Self {
        let surroundings = Surroundings::here(options.libs.clone());
        let inventory = Inventory::search(&surroundings);
        let facts = Facts {
            host: Host::read(&surroundings, &inventory),
            configured: options.libs.clone(),
            is_cublaslt_off: options.no_cublaslt,
            is_cudnn_off: options.no_cudnn,
            selection: inventory.choose(None),
            inventory,
            ..Facts::default()
        };
        Self { facts, prober: Prober::new(options.probe_timeout.unwrap_or(limit)) }
    }

    /// Gathers what a server must know before it starts.
    pub async fn essentials(options: &SurveyOptions, limit: Duration) -> Self {
        let mut survey = Self::of_files(options, limit);
        let Self { facts, prober } = &mut survey;
        facts.driver =
            OptionFuture::from(facts.used(Library::Driver).map(|driver| ask_driver(prober, driver))).await;
        facts.selection =
            Selection { compile_target: options.compile_target, ..facts.inventory.choose(facts.driver()) };
        if rules::driver::blocker(&survey.facts).is_none() {
            survey.examine_needed().await;
        }
        survey
    }

    async fn examine_needed(&mut self) {
        // The name of cuDNN's file does not tell which CUDA it is for, so only a probe can choose among its copies.
        let cudnns = Vec::from_iter(self.facts.inventory.of(Library::Cudnn).take(OTHER_COPIES).cloned());
        let cudnns = if self.facts.is_cudnn_off { Vec::new() } else { cudnns };
        let needed = NEEDED.iter().filter_map(|&library| self.facts.used(library));
        self.examine(needed.chain(&cudnns).cloned().collect()).await;
        let usable = cudnns.into_iter().find(|file| rules::cudnn::objection(&self.facts, file).is_none());
        self.facts.selection.cudnn = usable.map(|file| file.path);
        self.facts.selection.skips_cublaslt =
            self.facts.is_cublaslt_off || self.facts.defect(Library::CublasLt).is_some();
    }

    /// Extends the survey to every library, and to NVML's telemetry.
    pub async fn widen(&mut self) {
        self.examine_needed().await;
        let facts = &self.facts;
        let files = NEEDED.into_iter().chain(Library::OPTIONAL).chain([Library::Nvml]).flat_map(|library| {
            let unnamed = facts.inventory.of(library).filter(|file| file.named_version().0.len() < 2);
            facts.used(library).into_iter().chain(unnamed.take(OTHER_COPIES))
        });
        self.examine(files.cloned().collect()).await;
        self.read_telemetry().await;
        self.facts.is_wide = true;
    }

    pub async fn read_telemetry(&mut self) {
        self.facts.nvml = self.ask_nvml().await;
    }

    pub async fn ask_nvml(&self) -> Option<Probed<NvmlFacts>> {
        let nvml = self.facts.used(Library::Nvml).map(|nvml| {
            self.prober.ask(Probe::Nvml(nvml.path.clone()), |event| {
                if let Event::Nvml(facts) = event { Some(facts) } else { None }
            })
        });
        OptionFuture::from(nvml).await
    }

    async fn examine(&mut self, mut files: Vec<LibraryFile>) {
        let facts = &self.facts;
        let mut seen = std::collections::HashSet::new();
        files.retain(|file| !facts.libraries.contains_key(&file.path) && seen.insert(file.path.clone()));
        let probes = files.iter().map(async |file| {
            let partner = match file.library {
                Library::Cublas if facts.used(file.library) == Some(file) => facts.selection.cublaslt.clone(),
                Library::Cublas => facts.inventory.partner(file).map(|partner| partner.path.clone()),
                _ => None,
            };
            let probe = Probe::Library { library: file.library, path: file.path.clone(), partner };
            (
                file.path.clone(),
                self.prober
                    .ask(probe, |event| if let Event::Library(facts) = event { Some(facts) } else { None })
                    .await,
            )
        });
        let answers = join_all(probes).await;
        self.facts.libraries.extend(answers);
    }

    /// Runs the self-test on each device in a process of its own, so that one cannot take the others down.
    /// `excuse` gives the reason to skip a device, if there is one.
    pub async fn test(
        &mut self,
        backend: BackendKind,
        devices: &[u32],
        is_full: bool,
        excuse: impl Fn(u32) -> Option<&'static str>,
    ) {
        let libraries = &self.facts.selection;
        let is_blocked = backend == BackendKind::Cuda && !rules::blockers(&self.facts).is_empty();
        let tests = devices.iter().map(|&device| {
            let request = SelfTest { backend, libraries: libraries.clone(), device, is_full };
            let is_unfit =
                backend == BackendKind::Cuda && rules::device::unfitness(&self.facts, device).is_some();
            let excuse = excuse(device).or((is_blocked || is_unfit).then_some("see the findings"));
            let prober = &self.prober;
            async move {
                let stages = request.stages();
                let trial = if excuse.is_some() {
                    Trial::default()
                } else {
                    prober.trial(Probe::SelfTest(request)).await
                };
                (device, with_every_stage(trial, stages, excuse.unwrap_or("an earlier stage failed")))
            }
        });
        let trials = join_all(tests).await;
        self.facts.self_tests.extend(trials);
    }

    /// Makes a handle in each optional library. The probes run one after another, since a card in exclusive
    /// mode admits one process.
    pub async fn make_handles(&mut self) {
        let works = |trial: &Trial| trial.memory.is_some();
        let Some((&device, _)) = self.facts.self_tests.iter().find(|(_, trial)| works(trial)) else { return };
        for library in Library::OPTIONAL {
            let Some(file) = self.facts.used(library).filter(|_| self.facts.defect(library).is_none()) else {
                continue;
            };
            let probe = Probe::Handle {
                library,
                path: file.path.clone(),
                libraries: self.facts.selection.clone(),
                device,
            };
            let trial = self.prober.trial(probe).await;
            self.facts.handles.insert(library, trial);
        }
    }
}

/// Probes the driver. A card that crashes or hangs the probe is skipped in the next attempt, so that the
/// other cards are still examined.
async fn ask_driver(prober: &Prober, driver: &LibraryFile) -> Probed<DriverFacts> {
    let mut skipped_cards = Vec::new();
    loop {
        let probe = Probe::Driver(driver.path.clone(), skipped_cards.clone());
        let answer = prober
            .ask(probe, |event| if let Event::Driver(facts) = event { Some(facts) } else { None })
            .await;
        let culprit = answer.as_ref().err().and_then(|probe_failure| {
            Some((
                probe_failure.step.strip_prefix("device ")?.parse().ok()?,
                format!("the driver {probe_failure}"),
            ))
        });
        match culprit.filter(|(card, _)| skipped_cards.iter().all(|(known, _)| known != card)) {
            Some(culprit) => skipped_cards.push(culprit),
            None => return answer,
        }
    }
}

fn with_every_stage(mut trial: Trial, names: Vec<String>, excuse: &str) -> Trial {
    for name in names.into_iter().skip(trial.stages.len()) {
        let (verdict, detail, time) =
            match trial.probe_failure.as_ref().filter(|probe_failure| probe_failure.step == name) {
                Some(probe_failure) => (
                    Verdict::Failed(telegpu_graph::Reason::DeviceFault, None),
                    format!("it {probe_failure}"),
                    probe_failure.time,
                ),
                None => (Verdict::Skipped, excuse.to_owned(), Duration::ZERO),
            };
        trial.stages.push(Stage { name, verdict, detail, time });
    }
    trial
}

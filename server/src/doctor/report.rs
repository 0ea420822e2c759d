//! Converts the doctor's facts and findings into the protocol's messages.

use telegpu_cuda::libraries::{Library, LibraryFile, Version};
use telegpu_doctor::probe::Verdict;
use telegpu_doctor::{Facts, probe, rules};
use telegpu_proto::v1;
use telegpu_proto::v1::*;

pub fn of(facts: &Facts) -> MachineReport {
    let host = &facts.host;
    let nvrtc = facts.of_used(Library::Nvrtc).and_then(|nvrtc| nvrtc.compiler.as_ref());
    let has_cards = facts.cards().next().is_some();
    let mut devices =
        Vec::from_iter(facts.cards().map(|(index, _)| index).chain(facts.self_tests.keys().copied()));
    devices.sort();
    devices.dedup();
    MachineReport {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        system: host.system.clone(),
        in_container: host.is_container,
        in_wsl: host.is_wsl,
        kernel_module_version: known(host.kernel_module.clone()),
        driver_cuda_version: known(facts.driver_cuda().cloned()),
        libraries: Library::ALL.into_iter().map(|kind| library(facts, kind)).collect(),
        gemm_library: if rules::blockers(facts).is_empty() {
            facts.blas().name().to_owned()
        } else {
            String::new()
        },
        ptx_version: known(nvrtc.and_then(|compiler| compiler.ptx_version.clone())),
        compile_targets: nvrtc
            .into_iter()
            .flat_map(|compiler| &compiler.targets)
            .map(|target| format!("sm_{target}"))
            .collect(),
        variables: host.variables.iter().cloned().map(|(name, value)| Variable { name, value }).collect(),
        devices: devices.into_iter().map(|index| device(facts, index, has_cards)).collect(),
    }
}

pub fn findings(findings: Vec<telegpu_doctor::Finding>) -> Vec<Finding> {
    let convert = |finding: telegpu_doctor::Finding| {
        let severity = match finding.severity {
            telegpu_doctor::Severity::Info => Severity::Info,
            telegpu_doctor::Severity::Warning => Severity::Warning,
            telegpu_doctor::Severity::Error => Severity::Error,
        };
        Finding::new(&format!("{:?}", finding.code), severity, finding.message, finding.remedy)
    };
    findings.into_iter().map(convert).collect()
}

fn known(version: Option<Version>) -> String {
    version.filter(|version| version.major().is_some()).map_or(String::new(), |version| version.to_string())
}

fn library(facts: &Facts, library: Library) -> LibraryReport {
    let used = facts.used(library);
    let copy = |file: &LibraryFile| LibraryCopy {
        path: file.path.display().to_string(),
        version: known(match library {
            Library::Driver | Library::Nvml if file.named_version().major() <= Some(1) => {
                facts.driver_release().filter(|_| Some(file) == used)
            }
            _ => Some(facts.version(file)),
        }),
        origin: file.origin.describe().to_owned(),
    };
    let (missing, load_error) = match library {
        Library::Driver => facts.driver().map(|driver| (driver.missing.clone(), driver.load_error.clone())),
        _ => facts.of_used(library).map(|used| (used.missing.clone(), used.load_error.clone())),
    }
    .unwrap_or_default();
    let probe_failure = used.and_then(|file| facts.libraries.get(&file.path)?.as_ref().err());
    let handle = facts.handles.get(&library).map(|trial| {
        trial.stages.first().map_or_else(
            || v1::Stage {
                name: "handle".to_owned(),
                verdict: v1::Verdict::Fail.into(),
                ..v1::Stage::default()
            },
            stage,
        )
    });
    LibraryReport {
        name: library.name().to_owned(),
        used: used.map(copy),
        others: facts.inventory.of(library).filter(|&file| Some(file) != used).map(copy).collect(),
        missing_symbols: missing,
        load_error: load_error
            .or(probe_failure.map(|probe_failure| format!("it {probe_failure}")))
            .unwrap_or_default(),
        handle,
    }
}

fn device(facts: &Facts, index: u32, is_card: bool) -> DeviceReport {
    let card = facts.cards().nth(index as usize).and_then(|(_, card)| card.as_ref().ok());
    let trial = facts.self_tests.get(&index);
    let telemetry = card.and_then(|card| facts.telemetry(card));
    // NVML's figures come first, as the self-test's own context takes some of what CUDA calls free.
    let memory = telemetry.and_then(|telemetry| telemetry.memory).or(trial.and_then(|trial| trial.memory));
    DeviceReport {
        label: format!("{}:{index}", if is_card { "cuda" } else { "cpu" }),
        name: card.map(|card| card.name.clone()).unwrap_or_default(),
        uuid: card.map(|card| card.uuid.clone()).unwrap_or_default(),
        architecture: card.map(|card| format!("sm_{}", card.sm)).unwrap_or_default(),
        free_bytes: memory.map(|memory| memory.0),
        total_bytes: memory.map(|memory| memory.1),
        telemetry: telemetry.map(self::telemetry),
        stages: trial.into_iter().flat_map(|trial| &trial.stages).map(stage).collect(),
    }
}

fn telemetry(read: &probe::Telemetry) -> Telemetry {
    Telemetry {
        load_percent: read.load_percent,
        temperature_celsius: read.celsius,
        power_watts: read.watts[0],
        power_limit_watts: read.watts[1],
        throttling: read.throttling.as_ref().map(|reasons| reasons.join(", ")),
        corrected_ecc_errors: read.ecc_errors[0],
        uncorrected_ecc_errors: read.ecc_errors[1],
        pcie_generation: read.pcie_generation[0],
        max_pcie_generation: read.pcie_generation[1],
        pcie_lanes: read.pcie_lanes[0],
        max_pcie_lanes: read.pcie_lanes[1],
    }
}

fn stage(stage: &probe::Stage) -> v1::Stage {
    let verdict = match stage.verdict {
        Verdict::Passed => v1::Verdict::Pass,
        Verdict::Skipped => v1::Verdict::Skip,
        Verdict::Failed(..) => v1::Verdict::Fail,
    };
    v1::Stage {
        name: stage.name.clone(),
        verdict: verdict.into(),
        time_us: stage.time.as_micros() as u64,
        detail: stage.detail.clone(),
    }
}

//! What may be wrong with any library, and with those that the server can do without.

use telegpu_cuda::libraries::{Library, LibraryFile, Origin};
use telegpu_ipc::PRECISION_OVERRIDES;

use super::advice::install_command;
use crate::facts::Facts;
use crate::probe::{NvmlFailure, Verdict};
use crate::{Code, Finding, Severity};

pub fn remarks(facts: &Facts) -> Vec<Finding> {
    let newer =
        [facts.blas(), Library::Nvrtc].into_iter().filter_map(|library| newer_than_driver(facts, library));
    let toolkit =
        Library::ALL.into_iter().filter(|library| ![Library::Driver, Library::Nvml].contains(library));
    let mut findings = Vec::from_iter(newer.filter(|finding| !finding.is_error()));
    findings.extend(toolkit.filter_map(|library| shadowed(facts, library)));
    findings.extend(
        facts
            .configured
            .iter()
            .filter(|_| facts.inventory.0.iter().all(|file| file.origin != Origin::Configured))
            .map(|folder| {
                Code::LIBS_EMPTY.warning(
                    format!(
                        "{} holds none of NVIDIA's libraries, so the machine's own are used",
                        folder.display()
                    ),
                    "Check the folder that --libs or TELEGPU_LIBS names",
                )
            }),
    );
    findings.extend(
        PRECISION_OVERRIDES
            .iter()
            .filter_map(|name| Some((name, facts.host.variable(name).filter(|&value| value != "0")?)))
            .map(|(name, value)| {
                Code::PRECISION_OVERRIDE.info(
                    format!(
                        "{name} is {value:?}, which may lower other programs' precision; telegpu ignores it"
                    ),
                    "Ask for TF32 on the GEMM itself",
                )
            }),
    );
    if facts.is_wide {
        findings.extend(optional(facts).chain(telemetry(facts)));
    }
    findings
}

pub fn newer_than_driver(facts: &Facts, library: Library) -> Option<Finding> {
    let file = facts.used(library)?;
    let driver = facts.driver_cuda()?;
    let cuda = facts.of_used(library)?.cuda.as_ref().filter(|&cuda| cuda > driver)?;
    let both = format!(
        "{} {} is from CUDA {cuda}, and the driver runs CUDA {driver}",
        library.name(),
        facts.identify(file)
    );
    let remedy = format!("Upgrade the driver, or remove that copy and run {}", install_command(facts));
    Some(if cuda.major() > driver.major() {
        Code::LIBRARY_NEWER_MAJOR.error(format!("{both}; a newer major version cannot work"), remedy)
    } else {
        Code::LIBRARY_NEWER_MINOR
            .warning(format!("{both}. That works, but PTX from CUDA {cuda} does not load"), remedy)
    })
}

fn shadowed(facts: &Facts, library: Library) -> Option<Finding> {
    let copies = facts.inventory.of(library);
    let used = facts.used(library)?;
    let first = copies.clone().next()?;
    // A wheel's file name tells only the major version, so versions are compared only as far as both go.
    let is_older = |old: &LibraryFile, new: &LibraryFile| {
        let old = facts.version(old).0;
        let new = facts.version(new).0;
        old.iter().zip(&new).find(|(old, new)| old != new).is_some_and(|(old, new)| old < new)
    };
    let newest =
        copies.clone().filter(|other| is_older(first, other)).max_by_key(|other| facts.version(other))?;
    let is_needed = !Library::OPTIONAL.contains(&library);
    // cuBLAS and cuBLASLt are reported as one, and a folder that the user named is meant to come first.
    if first.origin == Origin::Configured
        || (library == Library::CublasLt && shadowed(facts, Library::Cublas).is_some())
    {
        return None;
    }
    let listed = Vec::from_iter(copies.map(|file| {
        format!(
            "{} ({}{})",
            facts.identify(file),
            file.origin.describe(),
            if file == used && is_needed {
                ", used"
            } else if file == used {
                ", wins"
            } else {
                ""
            }
        )
    }));
    let is_accident = is_needed
        && is_older(used, newest)
        && used.origin == Origin::LibraryPath
        && newest.origin != Origin::Python;
    Some(Code::LIBRARY_SHADOWED.at(
        if is_accident { Severity::Warning } else { Severity::Info },
        format!("an older {} comes before a newer one. In order: {}", library.name(), listed.join("; ")),
        if is_older(used, newest) {
            format!(
                "To use the newer one, remove the older, or pass --libs {}",
                newest.path.with_file_name("").display()
            )
        } else {
            "telegpu passes over the older one, but other programs may not".to_owned()
        },
    ))
}

fn optional(facts: &Facts) -> impl Iterator<Item = Finding> {
    const REMEDY: &str = "The server does not need that; install it only for another program that does";
    let (absent, present): (Vec<_>, Vec<_>) =
        Library::OPTIONAL.into_iter().partition(|&library| facts.used(library).is_none());
    let names = Vec::from_iter(absent.iter().map(|library| library.name())).join(", ");
    let broken = present.into_iter().filter_map(|library| {
        let handle = facts.handles.get(&library).and_then(|trial| {
            let failed = trial
                .stages
                .iter()
                .find(|stage| stage.verdict != Verdict::Passed)
                .map(|stage| stage.detail.clone());
            let cause =
                failed.or(trial.probe_failure.as_ref().map(|probe_failure| format!("it {probe_failure}")))?;
            Some(format!("{} makes no handle: {cause}", facts.identify(facts.used(library)?)))
        });
        Some(
            Code::OPTIONAL_LIBRARY_BROKEN
                .info(format!("{} {}", library.name(), facts.defect(library).or(handle)?), REMEDY),
        )
    });
    (!absent.is_empty())
        .then(|| Code::OPTIONAL_LIBRARY_MISSING.info(format!("not found: {names}"), REMEDY))
        .into_iter()
        .chain(broken)
}

fn telemetry(facts: &Facts) -> Option<Finding> {
    let cause = match &facts.nvml {
        None => "libnvidia-ml.so.1 is missing".to_owned(),
        Some(Err(probe_failure)) => format!("NVML {probe_failure}"),
        Some(Ok(nvml)) => match &nvml.failure {
            Some(NvmlFailure::Mismatch) => return None,
            Some(NvmlFailure::Other(error)) => format!("NVML does not start: {error}"),
            None => {
                let is_dark =
                    |card| facts.telemetry(card).is_none_or(|telemetry| telemetry.load_percent.is_none());
                let (index, _) = facts.cards().find(|(_, card)| card.as_ref().is_ok_and(is_dark))?;
                format!("NVML withholds figures of device {index}, as it does under MIG and WSL")
            }
        },
    };
    Some(Code::NVML_UNAVAILABLE.info(
        format!("{cause}. The report has less telemetry, and computing goes on"),
        "NVML comes with the driver; a container gets it with NVIDIA_DRIVER_CAPABILITIES=compute,utility",
    ))
}

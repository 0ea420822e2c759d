//! The rules for each device and its self-test.

use telegpu_cuda::libraries::Library;
use telegpu_graph::{Reason, Size};

use super::advice::install_command;
use crate::facts::Facts;
use crate::probe::{CardFacts, Stage, Verdict};
use crate::{Code, Finding, Severity};

/// CUDA 12 compiles for no older target.
const OLDEST_SM: i32 = 52;
const CHECK: &str = "Look for Xid errors in `dmesg`, and try after a reboot. If only this card fails, suspect the card; if all do, install the driver and cuBLAS again";

pub fn remarks(facts: &Facts) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, card) in facts.cards() {
        findings.extend(unfitness(facts, index));
        findings.extend(card.iter().flat_map(|card| condition(facts, index, card)));
    }
    findings.extend(facts.self_tests.keys().filter_map(|&index| failure(facts, index)));
    findings
}

/// Returns why a device cannot work, if that is known without running anything on it.
pub fn unfitness(facts: &Facts, index: u32) -> Option<Finding> {
    let card = match facts.cards().nth(index as usize)?.1 {
        Ok(card) => card,
        Err(error) => {
            return Some(
                Code::SELF_TEST_FAILED.error(format!("device {index} does not answer: {error}"), CHECK),
            );
        }
    };
    let last = card.last_cuda()?;
    let subject = format!("{} is sm_{}, which CUDA supports up to {last}", subject(facts, index), card.sm);
    if card.sm < OLDEST_SM {
        return Some(Code::CARD_TOO_OLD.error(
            format!("{subject}; telegpu needs sm_{OLDEST_SM} and CUDA 12"),
            "Use a newer card, or --backend cpu",
        ));
    }
    let is_too_new = |library| {
        let cuda = facts.of_used(library)?.cuda.clone().filter(|cuda| cuda.major() > last.major())?;
        Some((facts.used(library)?, cuda))
    };
    let (file, cuda) = [facts.blas(), Library::Nvrtc].into_iter().find_map(is_too_new)?;
    Some(Code::CARD_TOO_OLD.error(
        format!("{subject}, and {} {} is from CUDA {cuda}", file.library.name(), facts.identify(file)),
        format!("Install CUDA 12's libraries, which the server then prefers: {}", install_command(facts)),
    ))
}

/// Explains the first stage of the self-test that failed. Later stages mostly fail for the same cause.
pub fn failure(facts: &Facts, index: u32) -> Option<Finding> {
    let trial = facts.self_tests.get(&index)?;
    let subject = subject(facts, index);
    let failed = |stage: &Stage| {
        if let Verdict::Failed(reason, status) = stage.verdict {
            Some((stage.clone(), reason, status))
        } else {
            None
        }
    };
    let (Stage { name, detail, .. }, reason, status) =
        match (trial.stages.iter().find_map(failed), &trial.probe_failure) {
            (Some(failed), probe_failure)
                if probe_failure.as_ref().is_none_or(|probe_failure| probe_failure.step != failed.0.name) =>
            {
                failed
            }
            (_, probe_failure) => {
                return Some(super::advice::probe_failure(
                    &format!("the self-test of {subject}"),
                    probe_failure.as_ref()?,
                    Severity::Error,
                ));
            }
        };
    let card = card(facts, index);
    Some(match (status, card) {
        (Some(46), Some(card)) => Code::DEVICE_TAKEN.error(
            format!("{subject} is {} (error 46){}. In exclusive mode, private workers for callers' kernels cannot run", if card.is_exclusive { "in exclusive mode and taken" } else { "busy or prohibited" }, holders(facts, card)),
            format!("Stop that process, or let processes share the card: `sudo nvidia-smi -i {} -c DEFAULT`", card.uuid),
        ),
        (Some(status @ (200 | 209 | 218 | 222 | 300)), Some(card)) => invalid_image(facts, &subject, card, &name, status),
        (Some(221), _) => ptx_compiler_missing(facts, &subject),
        (Some(223), _) => Code::PTX_JIT_DISABLED.error(
            format!("{subject} cannot load kernels that are PTX, because CUDA_DISABLE_PTX_JIT forbids the driver to compile them (error 223)"),
            "Unset CUDA_DISABLE_PTX_JIT for the server",
        ),
        (Some(status @ (802..=804 | 999)), _) => {
            let finding = super::driver::refusal(facts, facts.used(Library::Driver)?, status, &detail);
            Finding { message: format!("{subject} failed the stage \"{name}\": {}", finding.message), ..finding }
        }
        (_, Some(card)) if reason == Reason::Unsupported && detail.contains("cuBLAS") => Code::CUBLAS_UNUSABLE.error(
            format!("{subject} is sm_{}, and the library refuses it in the stage \"{name}\", so it is probably older than the card: {detail}", card.sm),
            format!("Remove that copy, and run {}", install_command(facts)),
        ),
        _ if reason == Reason::OutOfMemory => {
            let memory = card.and_then(|card| facts.telemetry(card)?.memory).or(trial.memory);
            let free = memory.map_or(String::new(), |(free, total)| format!(", with {} free of {}", Size(free), Size(total)));
            let message = format!("{subject} had no room for the stage \"{name}\"{free}{}", card.map_or(String::new(), |card| holders(facts, card)));
            Code::DEVICE_FULL.at(if facts.served.contains(&index) { Severity::Warning } else { Severity::Error }, message, "Free some of its memory, and try again")
        }
        _ => {
            let aside = if detail.contains("cuBLASLt") { "Try --no-cublaslt, which runs GEMMs on cuBLAS. " } else { "" };
            Code::SELF_TEST_FAILED.error(format!("{subject} failed the stage \"{name}\": {detail}"), format!("{aside}{CHECK}"))
        }
    })
}

fn ptx_compiler_missing(facts: &Facts, subject: &str) -> Finding {
    let folder = facts.used(Library::Driver).map(|driver| driver.path.with_file_name("")).unwrap_or_default();
    let source = if facts.host.is_container {
        "A container gets it from its host with NVIDIA_DRIVER_CAPABILITIES=compute,utility, and on GKE in /usr/local/nvidia/lib64"
    } else {
        "It comes with the driver, so install the driver again, whole"
    };
    Code::PTX_COMPILER_MISSING.error(
        format!(
            "{subject} cannot load kernels that are PTX, because the driver in {} does not find its libnvidia-ptxjitcompiler.so.1 (error 221)",
            folder.display()
        ),
        format!("If that file is on this machine, add its folder to LD_LIBRARY_PATH. {source}"),
    )
}

fn invalid_image(facts: &Facts, subject: &str, card: &CardFacts, stage: &str, status: u32) -> Finding {
    let nvrtc =
        facts.of_used(Library::Nvrtc).and_then(|nvrtc| Some((&nvrtc.version, nvrtc.compiler.as_ref()?)));
    let image = nvrtc.map_or("unknown".to_owned(), |(version, compiler)| {
        let newest = facts.selection.compile_target.unwrap_or(card.sm).min(card.sm);
        let target = compiler.targets.iter().rfind(|&&target| target <= newest).unwrap_or(&0);
        format!(
            "sm_{target}, from NVRTC {version} (PTX {})",
            compiler.ptx_version.clone().unwrap_or_default()
        )
    });
    let remedy = if facts.host.variable("CUDA_DISABLE_PTX_JIT").is_some_and(|value| value != "0") {
        "Unset CUDA_DISABLE_PTX_JIT".to_owned()
    } else {
        format!("Upgrade the driver, or remove that NVRTC and run {}", install_command(facts))
    };
    let driver = facts.driver_cuda().cloned().unwrap_or_default();
    let message = format!(
        "{subject} refused a kernel's image in the stage \"{stage}\" (error {status}). Card: sm_{}. Target: {image}. Driver: CUDA {driver}",
        card.sm
    );
    Code::INVALID_IMAGE.error(message, remedy)
}

fn condition(facts: &Facts, index: u32, card: &CardFacts) -> Vec<Finding> {
    let subject = subject(facts, index);
    let telemetry = facts.telemetry(card).cloned().unwrap_or_default();
    let is_taken = failure(facts, index).is_some_and(|finding| Code::DEVICE_TAKEN.names(&finding));
    let exclusive = (card.is_exclusive && !is_taken).then(|| {
        Code::DEVICE_EXCLUSIVE.warning(
            format!("{subject} is in exclusive mode, so private workers for callers' kernels cannot run beside the shared one"),
            format!("Let processes share the card: `sudo nvidia-smi -i {} -c DEFAULT`", card.uuid),
        )
    });
    let throttled =
        telemetry.throttling.as_ref().filter(|_| telemetry.is_throttled() == Some(true)).map(|reasons| {
            Code::DEVICE_THROTTLED.warning(
                format!("{subject} is slowed down by {}", reasons.join(" and ")),
                "Check its cooling and its power cables",
            )
        });
    let ecc = telemetry.ecc_errors[1].filter(|&count| count > 0).map(|count| {
        Code::ECC_ERRORS.warning(format!("{subject} has had {count} memory errors that ECC could not correct"), "Reboot, so that it retires those pages, and run `telegpud doctor --full`. If they come back, replace the card")
    });
    [exclusive, throttled, ecc].into_iter().flatten().collect()
}

fn card(facts: &Facts, index: u32) -> Option<&CardFacts> {
    facts.cards().nth(index as usize)?.1.as_ref().ok()
}

fn subject(facts: &Facts, index: u32) -> String {
    card(facts, index).map_or(format!("device {index}"), |card| format!("device {index} ({})", card.name))
}

fn holders(facts: &Facts, card: &CardFacts) -> String {
    let processes = facts.telemetry(card).into_iter().flat_map(|telemetry| &telemetry.processes);
    let named = |(id, name): &(u32, String)| {
        if name.is_empty() { format!("process {id}") } else { format!("process {id} ({name})") }
    };
    match Vec::from_iter(processes.map(named)) {
        names if names.is_empty() => "; NVML does not say who holds it".to_owned(),
        names => format!("; it is held by {}", crate::facts::few(&names)),
    }
}

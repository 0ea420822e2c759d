//! The rules for NVRTC, which compiles every kernel but those of the libraries.

use telegpu_cuda::libraries::Library::Nvrtc;

use super::advice::install_command;
use super::libraries;
use crate::facts::Facts;
use crate::{Code, Finding};

const WHY: &str = "Without it, the server cannot compile the kernels of a graph";

pub fn blocker(facts: &Facts) -> Option<Finding> {
    let install = format!("Run {}", install_command(facts));
    let Some(file) = facts.used(Nvrtc) else {
        return Some(Code::NVRTC_MISSING.error(format!("libnvrtc is missing. {WHY}"), install));
    };
    let failure =
        facts.of_used(Nvrtc).and_then(|nvrtc| nvrtc.compiler.as_ref()?.failure.as_ref()).map(|failure| {
            let cause =
                if failure.contains("BUILTIN") { "its libnvrtc-builtins is missing" } else { failure };
            format!("{} cannot compile: {cause}", facts.identify(file))
        });
    let broken = facts.defect(Nvrtc).or(failure);
    let broken = broken.map(|defect| {
        Code::NVRTC_BROKEN.error(format!("NVRTC {defect}. {WHY}"), format!("Remove that copy. {install}"))
    });
    broken
        .or(libraries::newer_than_driver(facts, Nvrtc).filter(Finding::is_error))
        .or_else(|| lacks_target(facts))
}

fn lacks_target(facts: &Facts) -> Option<Finding> {
    let nvrtc = facts.of_used(Nvrtc)?;
    let oldest = *nvrtc.compiler.as_ref()?.targets.first()?;
    let limit = format!("NVRTC {} compiles only for sm_{oldest} and later", nvrtc.version);
    let held = facts.selection.compile_target.filter(|&held| held < oldest)?;
    Some(
        Code::NVRTC_BROKEN.error(
            format!("--compile-target is sm_{held}, and {limit}"),
            format!("Name sm_{oldest} or later"),
        ),
    )
}

pub fn remarks(facts: &Facts) -> Vec<Finding> {
    let (None, Some(nvrtc)) = (blocker(facts), facts.of_used(Nvrtc)) else { return Vec::new() };
    let targets = nvrtc.compiler.iter().flat_map(|compiler| &compiler.targets).copied();
    let held = facts.selection.compile_target;
    let newest = targets.filter(|&target| held.is_none_or(|held| target <= held)).max();
    let card = facts.cards().filter_map(|(_, card)| card.as_ref().ok()).max_by_key(|card| card.sm);
    let newer = card.zip(newest).filter(|(card, newest)| card.sm > *newest).map(|(card, newest)| {
        let (limit, remedy) = match held {
            Some(_) => ("is held to", "Drop --compile-target or TELEGPU_COMPILE_TARGET".to_owned()),
            None => ("knows targets up to", format!("For the card's newest instructions, remove that NVRTC and run {}", install_command(facts))),
        };
        let name = &card.name;
        let sm = card.sm;
        let version = &nvrtc.version;
        let message = format!("{name} is sm_{sm}, and NVRTC {version} {limit} sm_{newest}. Kernels are built as PTX for sm_{newest}, which the driver translates");
        Code::CARD_NEWER_THAN_COMPILER.info(message, remedy)
    });
    let headers = (!facts.host.has_fp16_header).then(|| {
        Code::HEADERS_MISSING.info(
            "cuda_fp16.h is missing. All of telegpu works, since no kernel of its own or a caller's takes a header",
            "Other programs that compile f16 kernels may need the toolkit's headers",
        )
    });
    newer.into_iter().chain(headers).collect()
}

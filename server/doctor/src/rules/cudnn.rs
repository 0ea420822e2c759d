//! The rules for cuDNN, without which convolutions and large attention are slower.

use telegpu_cuda::libraries::Library::{CublasLt, Cudnn, Nvrtc};
use telegpu_cuda::libraries::{LibraryFile, Version};

use super::advice::install_command;
use super::{blas, compiler};
use crate::facts::Facts;
use crate::{Code, Finding};

/// Earlier releases give other results for a query that sees no key, or have known faults in attention.
const OLDEST: [u32; 3] = [9, 10, 2];
/// Recent releases of cuDNN leave out older cards, so installing one would not help those.
const OLDEST_SM: i32 = 75;
const SLOWER: &str = "Convolutions run as GEMMs instead, which can take several times as long. Large 16-bit attention runs on telegpu's own kernel, which is slower by 10 to 50% on an H200";

pub fn remarks(facts: &Facts) -> Vec<Finding> {
    let has_use = facts.cards().any(|(_, card)| card.as_ref().is_ok_and(|card| card.sm >= OLDEST_SM));
    let is_blocked = blas::blocker(facts).or_else(|| compiler::blocker(facts)).is_some();
    if !has_use || is_blocked || facts.selection.cudnn.is_some() {
        return Vec::new();
    }
    let install = install_command(facts);
    let (code, cause, remedy) = match facts.used(Cudnn) {
        _ if facts.is_cudnn_off => {
            (Code::CUDNN_OFF, "is turned off".to_owned(), "drop --no-cudnn or TELEGPU_NO_CUDNN".to_owned())
        }
        None => (Code::CUDNN_MISSING, "is missing".to_owned(), format!("run {install}")),
        Some(file) => {
            let Some((code, cause)) = objection(facts, file) else { return Vec::new() };
            (code, cause, format!("remove that copy and run {install}"))
        }
    };
    vec![code.warning(format!("cuDNN {cause}. {SLOWER}"), format!("For full speed, {remedy}"))]
}

/// Returns why the server cannot use a copy, as the end of a sentence that starts with the library's name.
pub fn objection(facts: &Facts, file: &LibraryFile) -> Option<(Code, String)> {
    let name = facts.identify(file);
    let version = facts.version(file).0;
    // A wheel's file name tells only the major version.
    if version[..] < OLDEST[..version.len().min(OLDEST.len())] {
        return Some((Code::CUDNN_TOO_OLD, format!("{name} is older than {}", Version::of(OLDEST))));
    }
    let examined = facts.examined(&file.path);
    if let Some(part) = examined.and_then(|examined| examined.foreign_parts.first()) {
        return Some((
            Code::CUDNN_MIXED,
            format!("{name} has a part from another install, {}", part.display()),
        ));
    }
    if let Some(defect) = facts.defect_of(file) {
        return Some((Code::CUDNN_BROKEN, defect));
    }
    // cuDNN asks the loader for both of these by its own major version, and ends the process if it lacks the first.
    let own = examined?.cuda.as_ref().and_then(Version::major);
    [CublasLt, Nvrtc].into_iter().find_map(|partner| {
        let theirs = facts.of_used(partner).and_then(|partner| partner.cuda.as_ref()?.major());
        let release =
            |major: Option<u32>| major.map_or("an unknown CUDA".to_owned(), |major| format!("CUDA {major}"));
        let cause = format!(
            "{name} is for {}, and the {} in use is for {}",
            release(own),
            partner.name(),
            release(theirs)
        );
        (own.is_none() || own != theirs).then_some((Code::CUDNN_MIXED, cause))
    })
}

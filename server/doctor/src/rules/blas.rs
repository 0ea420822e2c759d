//! The rules for cuBLAS and cuBLASLt.

use telegpu_cuda::libraries::Library::{Cublas, CublasLt};
use telegpu_cuda::libraries::{Fault, Faults};

use super::advice::install_command;
use super::libraries;
use crate::facts::Facts;
use crate::{Code, Finding, Severity};

/// Returns the problem that leaves the server with no library for GEMMs, if there is one.
pub fn blocker(facts: &Facts) -> Option<Finding> {
    let install = format!("Run {}, or name a folder that has both with --libs", install_command(facts));
    let Some(cublaslt) = facts.used(CublasLt) else {
        let message = match facts.used(Cublas) {
            Some(cublas) => {
                format!("libcublasLt is missing, and {} cannot load without it", cublas.path.display())
            }
            None => "libcublas and libcublasLt are missing; the driver does not contain them".to_owned(),
        };
        return Some(Code::CUBLAS_NOT_FOUND.error(message, install));
    };
    if let Some(finding) = libraries::newer_than_driver(facts, facts.blas()).filter(Finding::is_error) {
        return Some(finding);
    }
    let install = format!("Remove that copy, or take its folder off the search path. {install}");
    let used = facts.used(facts.blas()).unwrap_or(cublaslt);
    let version = facts.version(used);
    if version.major().is_some_and(|major| (1..12).contains(&major)) {
        let message = format!(
            "{} {} is older than 12.0, which telegpu needs",
            used.library.name(),
            facts.identify(used)
        );
        return Some(Code::CUBLAS_UNUSABLE.error(message, install));
    }
    let defect = facts.defect(facts.blas())?;
    if let Some(Err(probe_failure)) = facts.libraries.get(&cublaslt.path) {
        return Some(super::advice::probe_failure(
            &format!("cuBLASLt at {}", cublaslt.path.display()),
            probe_failure,
            Severity::Error,
        ));
    }
    let first = facts.defect(CublasLt).unwrap_or_else(|| "is turned off".to_owned());
    Some(Code::CUBLAS_UNUSABLE.error(format!("cuBLASLt {first}, and cuBLAS {defect}"), install))
}

pub fn remarks(facts: &Facts) -> Vec<Finding> {
    let fallback = facts
        .used(Cublas)
        .filter(|_| facts.selection.skips_cublaslt && blocker(facts).is_none())
        .map(|cublas| {
            let instead = format!(
                "GEMMs run on cuBLAS {}, in graphs too; bias and activation take a kernel of their own",
                facts.identify(cublas)
            );
            match facts.defect(CublasLt) {
                Some(defect) => Code::CUBLASLT_INCOMPLETE.warning(
                    format!("cuBLASLt {defect}. {instead}"),
                    format!("For full speed, remove that copy and run {}", install_command(facts)),
                ),
                None => Code::CUBLASLT_OFF.warning(
                    format!("cuBLASLt is turned off. {instead}"),
                    "For full speed, drop --no-cublaslt or TELEGPU_NO_CUBLASLT",
                ),
            }
        });
    let spare = facts.defect(Cublas).filter(|_| !facts.selection.skips_cublaslt && blocker(facts).is_none()).map(|defect| {
        let message = format!("cuBLAS {defect}. GEMMs run on cuBLASLt, but have nothing to fall back on, and other programs may fail");
        Code::CUBLAS_UNUSABLE.warning(message, format!("Remove what is left of it, and run {}", install_command(facts)))
    });
    [fallback, spare, mixed(facts), serialized(facts)].into_iter().flatten().collect()
}

/// Reports a library whose GEMMs must run one at a time. Of its known faults, only this one has a workaround
/// that users may notice.
fn serialized(facts: &Facts) -> Option<Finding> {
    let used = facts.used(facts.blas())?;
    let version = &facts.of_used(facts.blas())?.version;
    let mut cards = facts.cards().filter_map(|(_, card)| card.as_ref().ok());
    let card = cards.find(|card| Faults::of(version, card.sm).has(Fault::Overlap))?;
    Some(Code::GEMMS_SERIALIZED.info(
        format!(
            "{} {} can be wrong on sm_{} when GEMMs overlap (NVIDIA's note 5807900), so the server runs them one at a time",
            used.library.name(),
            facts.identify(used),
            card.sm
        ),
        format!("For full speed, remove that copy and run {}", install_command(facts)),
    ))
}

/// Reports a cuBLAS and a cuBLASLt from different installs, in the pair that telegpu uses or else in the pair
/// that the loader gives to other programs.
fn mixed(facts: &Facts) -> Option<Finding> {
    let used = (facts.used(Cublas)?, facts.used(CublasLt)?);
    let major = |file| facts.version(file).major();
    let known = |file| {
        Some(facts.version(file).0).filter(|numbers| numbers.len() >= 3).map(|numbers| numbers[..3].to_vec())
    };
    let first_cublas = facts.inventory.of(Cublas).next()?;
    let first = (
        first_cublas,
        facts.inventory.of(CublasLt).find(|file| major(file) == major(first_cublas)).unwrap_or(used.1),
    );
    let (cublas, cublaslt) = [used, first].into_iter().find(|&(cublas, cublaslt)| {
        !cublas.is_beside(cublaslt)
            || known(cublas).zip(known(cublaslt)).is_some_and(|(one, other)| one != other)
    })?;
    let aside = if (cublas, cublaslt) == used {
        String::new()
    } else {
        format!(". telegpu avoids that, and takes both from {}", used.0.path.with_file_name("").display())
    };
    Some(Code::CUBLAS_MIXED.warning(
        format!("cuBLAS {} and cuBLASLt {} come from different installs, and may miss each other's symbols{aside}", facts.identify(cublas), facts.identify(cublaslt)),
        "Take the stray one off the loader's path, or name one whole install with --libs",
    ))
}

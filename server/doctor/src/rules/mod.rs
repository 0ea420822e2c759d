//! Turns facts into findings. Nothing here reads a file, a variable or a clock.

mod advice;
pub mod blas;
pub mod compiler;
pub mod cudnn;
pub mod device;
pub mod driver;
mod libraries;

use std::cmp::Reverse;

use telegpu_cuda::libraries::Library;

use crate::facts::Facts;
use crate::{Code, Finding};

/// Returns the findings that keep the server from serving any device.
pub fn blockers(facts: &Facts) -> Vec<Finding> {
    Vec::from_iter(
        driver::blocker(facts).or_else(|| blas::blocker(facts)).or_else(|| compiler::blocker(facts)),
    )
}

/// Returns all findings, the most severe first.
pub fn findings(facts: &Facts) -> Vec<Finding> {
    let mut findings = blockers(facts);
    // Without a working driver, the libraries matter only to someone who named a folder with `--libs`.
    if driver::blocker(facts).is_none() || facts.configured.is_some() {
        findings.extend(blas::blocker(facts).filter(|finding| {
            !findings.contains(finding)
                && (facts.used(Library::Cublas).is_some() || !Code::CUBLAS_NOT_FOUND.names(finding))
        }));
        findings.extend(compiler::blocker(facts).filter(|finding| !findings.contains(finding)));
        findings.extend(
            [driver::remarks, blas::remarks, compiler::remarks, cudnn::remarks, libraries::remarks]
                .iter()
                .flat_map(|rules| rules(facts)),
        );
    }
    findings.extend(device::remarks(facts));
    findings.sort_by_key(|finding| Reverse(finding.severity));
    findings
}

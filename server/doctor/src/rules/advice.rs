//! Findings and remedies that several rules share.

use telegpu_cuda::libraries::Surroundings;

use crate::facts::{Facts, ProbeFailure};
use crate::{Code, Finding, Severity};

pub fn probe_failure(subject: &str, probe_failure: &ProbeFailure, severity: Severity) -> Finding {
    let message = format!("{subject} {probe_failure} in the stage \"{}\"", probe_failure.step);
    let check = "Check that `nvidia-smi` works, and look for Xid errors in `dmesg`";
    match probe_failure.exit {
        Some(_) => Code::PROBE_CRASHED.at(
            severity,
            message,
            format!("{check}. If all is well there, install the library again"),
        ),
        None => Code::PROBE_HUNG.at(
            severity,
            message,
            format!("{check}; a reboot may be needed. If the machine is only slow, raise --probe-timeout"),
        ),
    }
}

/// Returns the one command that installs a cuBLAS, an NVRTC and a cuDNN that fit the driver and its cards, where the
/// server finds them.
pub fn install_command(facts: &Facts) -> String {
    let major = facts.driver().and_then(|driver| driver.newest_usable_major()).unwrap_or(12).max(12);
    let driver_minor =
        facts.driver_cuda().filter(|cuda| cuda.major() == Some(major)).and_then(|cuda| cuda.0.get(1));
    let below =
        |minor: Option<u32>| minor.map_or(format!("=={major}.*"), |minor| format!("<{major}.{minor}"));
    // NVRTC must be no newer than the driver, or the driver cannot load its PTX.
    let nvrtc = below(driver_minor.map(|minor| minor + 1));
    // cuBLAS 13 counts its own releases: 13.1 is for CUDA 13.0, 13.2 for CUDA 13.1, and 13.4 for CUDA 13.2.
    let cublas =
        below(driver_minor.map(|minor| if major == 13 { (2 * minor + 1).max(2) } else { minor + 1 }));
    let suffix = if major == 12 { "-cu12" } else { "" };
    format!(
        "`python3 -m pip install --upgrade --target ~/{} 'nvidia-cublas{suffix}{cublas}' 'nvidia-cuda-nvrtc{suffix}{nvrtc}' 'nvidia-cudnn-cu{major}==9.*'`",
        Surroundings::OWN_WHEELS
    )
}

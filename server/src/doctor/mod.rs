//! Which back end this machine gets, and what its users should know.

mod hardware;

use telegpu_proto::v1::Severity;
use telegpu_worker::messages::BackendKind;
use telegpu_worker::{DRIVER_NOT_FOUND, Finding, Platform};

use crate::config::BackendChoice;
use crate::supervisor::probe;

pub struct Diagnosis {
    pub backend: BackendKind,
    pub platform: Platform,
    pub findings: Vec<(Severity, Finding)>,
}

pub async fn choose_backend(choice: BackendChoice) -> Result<Diagnosis, Finding> {
    let why_cpu = if choice == BackendChoice::Cpu {
        cpu_finding("it was started with --backend cpu", "To use a GPU, start it without that flag")
    } else {
        match probe(BackendKind::Cuda).await {
            Ok(platform) => {
                return Ok(Diagnosis { backend: BackendKind::Cuda, platform, findings: Vec::new() });
            }
            Err(finding) => excuse_cuda(choice, finding, hardware::nvidia_evidence())?,
        }
    };
    tracing::info!("{why_cpu}");
    let platform = probe(BackendKind::Cpu).await?;
    Ok(Diagnosis { backend: BackendKind::Cpu, platform, findings: vec![(Severity::Info, why_cpu)] })
}

/// The reason to use the CPU, if this machine was never meant to have CUDA. Else the reason to refuse.
fn excuse_cuda(
    choice: BackendChoice,
    mut finding: Finding,
    hardware: Option<String>,
) -> Result<Finding, Finding> {
    if finding.code == DRIVER_NOT_FOUND {
        match hardware {
            Some(evidence) => finding.message += &format!(", although {evidence}"),
            None if choice == BackendChoice::Auto => {
                return Ok(cpu_finding(
                    "its machine has no NVIDIA card or driver",
                    "For a GPU's speed, run it on a machine with one",
                ));
            }
            None => {}
        }
    }
    finding.remedy += ". To compute on the CPU instead, pass --backend cpu";
    Err(finding)
}

fn cpu_finding(why: &str, remedy: &str) -> Finding {
    Finding::new("CPU_BACKEND", format!("the server computes on the CPU, because {why}"), remedy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(choice: BackendChoice, code: &str, hardware: Option<&str>) -> Result<String, String> {
        let excuse =
            excuse_cuda(choice, Finding::new(code, "broken", "Mend it"), hardware.map(str::to_owned));
        excuse.map(|finding| finding.code).map_err(|finding| finding.message)
    }

    #[test]
    fn only_a_machine_with_nothing_of_nvidia_gets_the_cpu_unasked() {
        use BackendChoice::{Auto, Cuda};
        assert_eq!(outcome(Auto, DRIVER_NOT_FOUND, None), Ok("CPU_BACKEND".into()));
        assert_eq!(
            outcome(Auto, DRIVER_NOT_FOUND, Some("a card is there")),
            Err("broken, although a card is there".into())
        );
        assert_eq!(outcome(Auto, "DRIVER_INIT_FAILED", None), Err("broken".into()));
        assert_eq!(outcome(Cuda, DRIVER_NOT_FOUND, None), Err("broken".into()));
    }
}

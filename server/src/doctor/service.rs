//! Answers the front's questions about the machine.

use std::cmp::Reverse;
use std::sync::Arc;

use telegpu_doctor::{Code, Finding};
use telegpu_front::{Doctor, Reading};
use telegpu_proto::v1::{self, ExamineMachineResponse, Library};
use telegpu_runtime::supervisor::Supervisor;

use super::{Diagnosis, Examiner, report};

pub struct ServerDoctor {
    pub diagnosis: Diagnosis,
    pub examiner: Examiner,
    pub supervisor: Arc<Supervisor>,
}

#[tonic::async_trait]
impl Doctor for ServerDoctor {
    fn backend(&self) -> &'static str {
        self.diagnosis.backend.name()
    }

    fn libraries(&self) -> Vec<Library> {
        self.diagnosis.libraries().into_iter().map(|(name, version)| Library { name, version }).collect()
    }

    fn findings(&self, has_stale_files: bool) -> Vec<v1::Finding> {
        report::findings(self.current_findings(has_stale_files))
    }

    async fn examine(&self, has_stale_files: bool) -> ExamineMachineResponse {
        let served = Vec::from_iter(self.supervisor.devices().iter().map(|device| device.index));
        let wanted = Vec::from_iter(served.iter().chain(self.diagnosis.left_out.keys()).copied());
        let (machine, mut findings) = self.examiner.examine(&self.diagnosis, &wanted, served).await;
        // A fresh finding replaces an earlier one with the same code, since it is more current.
        let mut earlier = self.current_findings(has_stale_files);
        earlier.retain(|old| {
            old.code == Code::DEVICE_LEFT_OUT || findings.iter().all(|new| new.code != old.code)
        });
        findings.extend(earlier);
        findings.sort_by_key(|finding| Reverse(finding.severity));
        ExamineMachineResponse { report: Some(machine), findings: report::findings(findings) }
    }

    async fn telemetry(&self) -> Vec<Reading> {
        let mut readings = Vec::new();
        for card in self.diagnosis.telemetry().await {
            for (metric, value) in [
                ("telegpu_gpu_load_ratio", card.load_percent.map(|percent| f64::from(percent) / 100.0)),
                ("telegpu_gpu_temperature_celsius", card.celsius.map(f64::from)),
                ("telegpu_gpu_power_watts", card.watts[0]),
                ("telegpu_gpu_throttled", card.is_throttled().map(f64::from)),
                ("telegpu_gpu_uncorrected_ecc_errors", card.ecc_errors[1].map(|count| count as f64)),
            ] {
                readings.extend(value.map(|value| Reading { uuid: card.uuid.clone(), metric, value }));
            }
        }
        readings
    }
}

impl ServerDoctor {
    fn current_findings(&self, has_stale_files: bool) -> Vec<Finding> {
        let broken =
            self.supervisor.devices().iter().filter_map(|device| device.scheduler().err()).map(|error| {
                let remedy =
                    "The server keeps starting new workers. If none lasts, read its log and check the card";
                Code::DEVICE_UNAVAILABLE.error(error.message(), remedy)
            });
        let left_out = self.diagnosis.left_out.iter().flat_map(|(index, cause)| {
            let message = format!(
                "device {index} failed when the server started ({:?}), and the others serve without it",
                cause.code
            );
            [Code::DEVICE_LEFT_OUT.error(message, "Once it is mended, restart the server"), cause.clone()]
        });
        // The message gives no details, since any user can read it. The admin finds them in the log.
        let stale = has_stale_files.then(|| {
            Code::RELOAD_FAILED.warning(
                "the users file or a certificate was changed and does not load, so the old one is in use",
                "Its admin finds the cause in the server's log",
            )
        });
        broken.chain(stale).chain(left_out).chain(self.diagnosis.findings.iter().cloned()).collect()
    }
}

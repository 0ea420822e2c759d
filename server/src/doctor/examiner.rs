//! Runs the doctor on a running server's machine, when a caller asks for that.

use std::time::{Duration, Instant};

use telegpu_doctor::{Finding, Survey, SurveyOptions, rules};
use telegpu_ipc::messages::BackendKind;
use telegpu_proto::v1::MachineReport;
use tokio::sync::Mutex;

use super::command::PROBE_LIMIT;
use super::{Diagnosis, report};

/// A result is reused for this long, since a self-test competes with the users' work on the device.
const FRESH_FOR: Duration = Duration::from_secs(10);

type Examination = (MachineReport, Vec<Finding>);

pub struct Examiner {
    options: SurveyOptions,
    latest: Mutex<Option<(Instant, Examination)>>,
}

impl Examiner {
    pub fn new(options: SurveyOptions) -> Self {
        Self { options, latest: Mutex::default() }
    }

    /// Tests only `wanted`, the devices that the server was told to use. Of those, it has workers on `served`.
    pub async fn examine(&self, diagnosis: &Diagnosis, wanted: &[u32], served: Vec<u32>) -> Examination {
        let mut latest = self.latest.lock().await;
        if let Some((_, examination)) = latest.as_ref().filter(|(made, _)| made.elapsed() < FRESH_FOR) {
            return examination.clone();
        }
        let mut survey = match diagnosis.backend {
            BackendKind::Cuda => Survey::essentials(&self.options, PROBE_LIMIT).await,
            BackendKind::Cpu => Survey::of_files(&self.options, PROBE_LIMIT),
        };
        if diagnosis.backend == BackendKind::Cuda {
            survey.widen().await;
        }
        let exclusive =
            survey.facts.cards().filter(|(_, card)| card.as_ref().is_ok_and(|card| card.is_exclusive));
        let held = Vec::from_iter(exclusive.map(|(index, _)| index).filter(|index| served.contains(index)));
        survey.facts.served = served;
        survey
            .test(diagnosis.backend, wanted, false, |index| {
                held.contains(&index).then_some("the server holds it in exclusive mode")
            })
            .await;
        let findings = match diagnosis.backend {
            BackendKind::Cuda => rules::findings(&survey.facts),
            BackendKind::Cpu => rules::device::remarks(&survey.facts),
        };
        latest.insert((Instant::now(), (report::of(&survey.facts), findings))).1.clone()
    }
}

//! A line that follows a run. It is drawn only on a terminal.

use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use telegpu_graph::printable;

use super::recorder::Recorder;
use super::tally::Figures;
use crate::units;

const TEMPLATE: &str = "{prefix} {bar:16} {wide_msg}";

pub struct Progress {
    name: String,
    bar: ProgressBar,
}

impl Progress {
    pub fn new(name: &str) -> Self {
        let style = ProgressStyle::with_template(TEMPLATE).expect("the template is valid");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        let progress = Self { name: printable(name), bar };
        progress.begin("preparing", Duration::MAX);
        progress
    }

    pub fn begin(&self, activity: &str, duration: Duration) {
        self.bar.update(|state| {
            state.set_len(duration.as_millis() as u64);
            state.set_pos(0);
        });
        self.bar.set_prefix(format!("{} {activity}", self.name).trim_start().to_owned());
    }

    pub fn show(
        &self,
        elapsed: Duration,
        requests: Option<u64>,
        recorders: &[Arc<Mutex<Recorder>>],
        latest: Option<&Figures>,
    ) {
        if self.bar.is_hidden() {
            return;
        }
        let [succeeded, errors, shed] =
            recorders.iter().fold([0; 3], |[succeeded, errors, shed], recorder| {
                let tally = &recorder.lock().totals.all;
                [succeeded + tally.succeeded, errors + tally.errors, shed + tally.shed]
            });
        let rate =
            latest.map_or(succeeded as f64 / elapsed.as_secs_f64(), |latest| latest.requests_per_second);
        let p99 = latest.and_then(|latest| latest.latency_us).map(|latency| units::time(latency.p99));
        let p99 = p99.map_or(String::new(), |p99| format!(", p99 {p99}"));
        if let Some(requests) = requests {
            self.bar.set_length(requests);
        }
        self.bar.set_position(requests.map_or(elapsed.as_millis() as u64, |_| succeeded + errors + shed));
        self.bar.set_message(format!("{}/s{p99}, {errors} errors, {shed} shed", units::number(rate)));
    }
}

//! What makes a run a failure.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;

use crate::load::Figures;
use crate::run::Run;
use crate::units::{self, micros};
use crate::values;

#[derive(Args)]
#[command(next_help_heading = "Thresholds, past which the exit status is 1")]
pub struct Thresholds {
    /// The median latency
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    max_p50: Option<Duration>,
    /// The 99th percentile of latency
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    max_p99: Option<Duration>,
    /// The 99.9th percentile of latency
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    max_p999: Option<Duration>,
    /// Successful requests a second
    #[arg(long, value_name = "R", value_parser = values::rate)]
    min_rate: Option<f64>,
    /// Failed requests, as a count or a share such as 0.1%
    #[arg(long, value_name = "N", default_value = "0")]
    max_errors: Allowance,
    /// Requests that the server shed for its load, or that it left no room to send, likewise
    #[arg(long, value_name = "N", default_value = "1%")]
    max_shed: Allowance,
}

#[derive(Clone, Copy)]
enum Allowance {
    Count(u64),
    Percent(f64),
}

impl FromStr for Allowance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let percent = values::percentage(text).ok().filter(|&share| share <= 100.0);
        let allowance = percent.map(Self::Percent).or_else(|| text.parse().ok().map(Self::Count));
        allowance.ok_or("write a count such as 10, or a share such as 0.1%")
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Count(count) => write!(f, "{count}"),
            Self::Percent(share) => write!(f, "{share}%"),
        }
    }
}

impl Allowance {
    fn allows(self, count: u64, requests: u64) -> bool {
        match self {
            Self::Count(most) => count <= most,
            Self::Percent(most) => 100.0 * count as f64 <= most * requests as f64,
        }
    }
}

impl Thresholds {
    pub fn breaches(&self, run: &Run) -> Vec<String> {
        let figures = &run.figures;
        let mut breaches = Vec::new();
        if let Some(latency) = figures.latency_us {
            for (name, most, fewest_samples, measured, with_stalls) in [
                ("p50", self.max_p50, 2, latency.p50, None),
                ("p99", self.max_p99, 100, latency.p99, run.p99_with_stalls_us),
                ("p999", self.max_p999, 1000, latency.p999, run.p999_with_stalls_us),
            ] {
                let Some(most) = most.map(micros) else { continue };
                let flag = format!("--max-{name} {}", units::time(most));
                if measured > most {
                    breaches.push(format!("{name} is {}, above {flag}", units::time(measured)));
                } else if let Some(stalled) = with_stalls.filter(|&stalled| stalled > most) {
                    let stalled = units::time(stalled);
                    breaches.push(format!(
                        "{name} is {stalled} with the requests that stalls kept the closed loop from sending, above {flag}"
                    ));
                } else if run.samples < fewest_samples {
                    let samples = run.samples;
                    breaches.push(format!(
                        "{flag} needs {fewest_samples} requests, and the run has {samples}; raise --duration or --requests"
                    ));
                }
            }
        }
        if let Some(least) = self.min_rate.filter(|&least| figures.requests_per_second < least) {
            let rate = units::number(figures.requests_per_second);
            breaches.push(format!("the rate is {rate} a second, below --min-rate {least}"));
        }
        let Figures { requests, errors, shed, .. } = *figures;
        if !self.max_errors.allows(errors, requests) {
            let reasons = Vec::from_iter(run.errors_by_reason.keys().copied()).join(", ");
            breaches.push(format!(
                "{errors} of {requests} requests failed ({reasons}), above --max-errors {}",
                self.max_errors
            ));
        }
        let due = requests + run.unsent;
        if !self.max_shed.allows(shed + run.unsent, due) {
            let fate = match (shed, run.unsent) {
                (_, 0) => "were shed (QUEUE_FULL)",
                (0, _) => "were never sent",
                _ => "were shed or never sent",
            };
            breaches.push(format!(
                "{} of {due} requests {fate}, above --max-shed {}",
                shed + run.unsent,
                self.max_shed
            ));
        }
        if figures.succeeded == 0 && run.is_complete {
            breaches.push("no request succeeded".to_owned());
        }
        breaches
    }
}

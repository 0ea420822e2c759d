//! What makes a run a failure.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use clap::Args;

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
    /// Successful requests a second
    #[arg(long, value_name = "R", value_parser = values::rate)]
    min_rate: Option<f64>,
    /// Failed requests, as a count or a share such as 0.1%
    #[arg(long, value_name = "N", default_value = "0")]
    max_errors: Allowance,
    /// Requests that the server shed for its load, likewise [default: any]
    #[arg(long, value_name = "N")]
    max_shed: Option<Allowance>,
}

#[derive(Clone, Copy)]
enum Allowance {
    Count(u64),
    Percent(f64),
}

impl FromStr for Allowance {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let allowance = match text.strip_suffix('%') {
            Some(share) => {
                share.parse().ok().filter(|share| (0.0..=100.0).contains(share)).map(Self::Percent)
            }
            None => text.parse().ok().map(Self::Count),
        };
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
        let percentiles = figures
            .latency_us
            .iter()
            .flat_map(|latency| [("p50", latency.p50, self.max_p50), ("p99", latency.p99, self.max_p99)]);
        for (name, measured, most) in percentiles {
            if let Some(most) = most.map(micros).filter(|&most| measured > most) {
                let measured = units::time(measured);
                let most = units::time(most);
                breaches.push(format!("{name} is {measured}, above --max-{name} {most}"));
            }
        }
        if let Some(least) = self.min_rate.filter(|&least| figures.requests_per_second < least) {
            let rate = units::number(figures.requests_per_second);
            breaches.push(format!("the rate is {rate} a second, below --min-rate {least}"));
        }
        for (count, causes, fate, flag, most) in [
            (figures.errors, &run.errors_by_reason, "failed", "--max-errors", Some(self.max_errors)),
            (figures.shed, &run.shed_by_reason, "were shed", "--max-shed", self.max_shed),
        ] {
            if let Some(most) = most.filter(|most| !most.allows(count, figures.requests)) {
                let requests = figures.requests;
                let reasons = Vec::from_iter(causes.keys().copied()).join(", ");
                breaches
                    .push(format!("{count} of {requests} requests {fate} ({reasons}), above {flag} {most}"));
            }
        }
        if figures.succeeded == 0 && run.is_complete {
            breaches.push("no request succeeded".to_owned());
        }
        breaches
    }
}

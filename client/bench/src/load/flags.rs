//! The flags that shape the load.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::values;

#[derive(Args, Clone)]
#[command(next_help_heading = "Load")]
pub struct LoadFlags {
    /// Callers that send side by side [default: one for each connection or token, else 1]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub clients: Option<usize>,
    /// Requests that each client may have in flight [default: 1; at a rate, up to 128]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub depth: Option<usize>,
    /// Requests a second from all clients together, whether or not answers come [default: each follows an answer]
    #[arg(long, value_name = "R", value_parser = values::rate)]
    pub rate: Option<f64>,
    /// How requests at a rate are spaced [default: constant]
    #[arg(long, value_enum)]
    pub arrivals: Option<Arrivals>,
    /// How long to measure [default: 5s, or the length of a replay with times]
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    pub duration: Option<Duration>,
    /// End the measurement after this many requests from all clients together, or at --duration if that is given
    #[arg(long, value_name = "N", value_parser = values::requests)]
    pub requests: Option<u64>,
    /// The deadline of each request, counted from when it is sent [default: none]
    #[arg(long, value_name = "TIME", value_parser = values::positive_time)]
    pub timeout: Option<Duration>,
    /// How long to run before measuring [default: a fifth of the duration, and 1s at most]
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub warmup: Option<Duration>,
    /// How long to wait for the last answers
    #[arg(long, value_name = "TIME", value_parser = values::positive_time, default_value = "30s")]
    pub drain: Duration,
    /// Connections that the clients share, each with a lease [default: one for each client]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub connections: Option<usize>,
    /// A file with a token on each line, which the connections take in turn
    #[arg(long, value_name = "FILE")]
    pub tokens: Option<PathBuf>,
    /// Threads that carry the connections [default: up to half of the cores]
    #[arg(long, value_name = "N", value_parser = values::count)]
    pub threads: Option<usize>,
    /// Give each request in flight outputs of its own, so that they may overlap on the device
    #[arg(long)]
    pub independent: bool,
    /// How long to poll for an answer, or for a request's time, before sleeping [default: 1ms; 0s with fewer than 4 cores]
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    pub spin: Option<Duration>,
    /// How often each thread checks an answer
    #[arg(long, value_name = "TIME", value_parser = values::time, default_value = "250ms")]
    pub check_every: Duration,
    /// Check no answers
    #[arg(long, conflicts_with = "check_every")]
    pub no_check: bool,
    /// For generated inputs and Poisson arrivals
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
}

#[derive(ValueEnum, Clone, Copy)]
pub enum Arrivals {
    Constant,
    Poisson,
}

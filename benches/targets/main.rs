//! The speed and memory targets, each beside its baseline from the same run. It needs an NVIDIA GPU,
//! except for `planning`, and for the parts on sharing with `--cpu`.
//!
//! Arguments pick parts by name, and `TELEGPUD_FLAGS` adds flags to the server. It exits 1 on a miss.

mod graphs;
#[path = "../../tests/suite/support/lab.rs"]
#[allow(dead_code, reason = "the tests use more of it")]
mod lab;
mod latency;
mod memory;
#[path = "../../tests/suite/support/process.rs"]
mod process;
mod sharing;
mod soak;
mod throughput;

use std::process::ExitCode;

use anyhow::Result;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_client::{Client, DType, GraphDef, HostTensor, NodeDef};

use process::{Daemon, command};

/// A server, a client of it, and the results so far.
struct Bench {
    gpu: Client,
    daemon: Daemon,
    misses: usize,
}

impl Bench {
    fn record(&mut self, what: &str, measured: String, target: &str, is_met: bool) {
        self.misses += usize::from(!report(what, measured, target, is_met));
    }
}

fn report(what: &str, measured: String, target: &str, is_met: bool) -> bool {
    println!("{} {what}: {measured} (target: {target})", if is_met { "met " } else { "MISS" });
    is_met
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let parts: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let mut misses = 0;
    for part in [
        "throughput",
        "latency",
        "steady",
        "upload",
        "graphs",
        "fusing",
        "planning",
        "shapes",
        "fairness",
        "recovery",
        "soak",
    ] {
        if !parts.is_empty() && !parts.iter().any(|wanted| wanted == part) {
            continue;
        }
        let is_met = match part {
            "planning" => Some(graphs::planning()?),
            "fairness" => Some(sharing::fairness().await?),
            "recovery" => Some(sharing::recovery().await?),
            "soak" => Some(tokio::task::spawn_blocking(soak::run).await??),
            _ => None,
        };
        if let Some(is_met) = is_met {
            misses += usize::from(!is_met);
            continue;
        }
        // A server for each part, so that no part's memory hides another's growth.
        let flags = std::env::var("TELEGPUD_FLAGS").unwrap_or_default();
        let daemon = Daemon::start(
            command("telegpud").args(["--backend", "cuda", "--devices", "0"]).args(flags.split_whitespace()),
        );
        let mut bench = Bench { gpu: Client::connect(&daemon.address).await?, daemon, misses: 0 };
        match part {
            "throughput" => throughput::run(&mut bench).await?,
            "latency" => latency::run(&mut bench).await?,
            "steady" => memory::steady(&mut bench).await?,
            "graphs" => graphs::launching(&mut bench).await?,
            "fusing" => graphs::fusing(&mut bench).await?,
            "shapes" => graphs::shapes(&mut bench).await?,
            _ => memory::upload(&mut bench).await?,
        }
        misses += bench.misses;
    }
    Ok(if misses == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn backend() -> &'static str {
    if std::env::args().any(|argument| argument == "--cpu") { "cpu" } else { "cuda" }
}

/// Random values, since a card multiplies zeros faster than data.
fn operands(dtype: DType, size: u64) -> Result<[HostTensor; 2]> {
    let mut random = SmallRng::seed_from_u64(size);
    let mut matrix = || {
        HostTensor::new(
            [size, size],
            Vec::from_iter((0..size * size).map(|_| random.random_range(-1.0..1.0_f32))),
        )?
        .cast(dtype)
    };
    Ok([matrix()?, matrix()?])
}

fn square_gemm(dtype: DType, size: u64) -> GraphDef {
    GraphDef::default()
        .input("a", dtype, [size, size])
        .input("b", dtype, [size, size])
        .node(NodeDef::new("c", "Gemm", ["a", "b"]))
        .output("c")
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

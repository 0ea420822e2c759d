//! The speed and memory targets, each beside its baseline from the same run. It needs an NVIDIA GPU,
//! except for `cpu`, and for the parts on text, on sharing, on parking and on the load tester with `--cpu`.
//!
//! Arguments pick parts by name, and `--list` names them. `TELEGPUD_FLAGS` adds flags to the server.
//! It exits 1 on a miss.

mod arrays;
mod child;
mod clients;
mod encoders;
mod files;
mod gate;
mod graphs;
#[path = "../../tests/suite/support/lab.rs"]
#[allow(dead_code, reason = "the tests use more of it")]
mod lab;
mod latency;
mod link;
mod long_graphs;
mod memory;
mod models;
mod parking;
mod pipeline;
#[path = "../../tests/suite/support/process.rs"]
mod process;
mod python;
mod sharing;
mod soak;
mod tensors;
mod text;
mod throughput;
mod training;
mod transfers;
mod vision;

use std::process::ExitCode;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_client::{Client, DType, GraphBuilder, GraphDef, HostTensor, Options, Transport};

use process::{Daemon, command};

const PARTS: &str = "latency far idle pipeline clients cached throughput transfers steady upload graphs arrays bert qwen3 shapes models text vision images files python tensors training compiled students fairness bystander beside scratch parking disk stateful recovery soak gate search";

static HAS_MISSED: AtomicBool = AtomicBool::new(false);

/// A server for one part, so that no part's memory hides another's growth, and a client of it over TCP.
struct Bench {
    gpu: Client,
    daemon: Daemon,
}

impl Bench {
    async fn start(backend: &str) -> Result<Self> {
        Self::with_flags(backend, &[]).await
    }

    async fn with_flags(backend: &str, own: &[&str]) -> Result<Self> {
        let flags = std::env::var("TELEGPUD_FLAGS").unwrap_or_default();
        let daemon = Daemon::start(
            command("telegpud")
                .args(["--backend", backend, "--devices", "0"])
                .args(own)
                .args(flags.split_whitespace()),
        );
        Ok(Self { gpu: connect(&daemon.address, false).await?, daemon })
    }
}

async fn connect(address: &str, same_host: bool) -> Result<Client> {
    let gpu = Options::default().same_host(same_host).connect(address).await?;
    ensure!(
        (gpu.transport() == Transport::SharedMemory) == same_host,
        "the client goes by {}",
        gpu.transport()
    );
    Ok(gpu)
}

fn report(what: &str, measured: String, target: &str, is_met: bool) {
    println!("{} {what}: {measured} (target: {target})", if is_met { "met " } else { "MISS" });
    HAS_MISSED.fetch_or(!is_met, Relaxed);
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    if let Ok(role) = std::env::var(clients::ROLE) {
        return clients::play(&role).await.map(|()| ExitCode::SUCCESS);
    }
    if std::env::args().any(|argument| argument == "--list") {
        println!("{PARTS}");
        return Ok(ExitCode::SUCCESS);
    }
    let mut parts: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    if parts.is_empty() {
        parts.extend(PARTS.split(' ').map(str::to_owned));
    }
    for part in parts {
        println!("# {part}");
        if let Err(error) = run(&part).await {
            report(&part, format!("{error:#}"), "no error", false);
        }
    }
    Ok(if HAS_MISSED.load(Relaxed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

async fn run(part: &str) -> Result<()> {
    let bench = async || Bench::start(backend()).await;
    match part {
        "latency" => latency::run(&bench().await?).await,
        "far" => link::far(&bench().await?).await,
        "idle" => link::idle(&bench().await?).await,
        "pipeline" => pipeline::run(&bench().await?).await,
        "clients" => clients::run(&bench().await?).await,
        "cached" => latency::cached(&bench().await?).await,
        "throughput" => throughput::run(&bench().await?).await,
        "cpu" => {
            let bench = Bench::start("cpu").await?;
            throughput::on_cpu(&bench).await?;
            encoders::on_cpu(&bench).await
        }
        "transfers" => transfers::run(&bench().await?).await,
        "steady" => memory::steady(&bench().await?).await,
        "upload" => memory::upload(&bench().await?).await,
        "graphs" => graphs::launching(&bench().await?).await,
        "arrays" => arrays::run(&bench().await?).await,
        "bert" => encoders::run(part, &[[1, 128], [8, 512], [32, 512]]).await,
        "qwen3" => encoders::run(part, &[[1, 128], [8, 512], [8, 2048]]).await,
        "shapes" => graphs::shapes(&bench().await?).await,
        "models" => models::run().await,
        "text" => text::run().await,
        "vision" => vision::on_device().await,
        "images" => vision::served().await,
        "files" => files::run(&bench().await?),
        "python" => python::run(&bench().await?).await,
        "tensors" => tensors::run(&bench().await?),
        "training" => training::against_eager().await,
        "compiled" => training::against_compiled().await,
        "students" => training::students(),
        "fairness" => sharing::fairness().await,
        "bystander" => sharing::bystander().await,
        "beside" => long_graphs::beside().await,
        "scratch" => long_graphs::scratch(&bench().await?).await,
        "parking" => parking::to_memory().await,
        "disk" => parking::to_disk().await,
        "stateful" => parking::latency_with_state().await,
        "recovery" => sharing::recovery().await,
        "soak" => tokio::task::spawn_blocking(soak::run).await?,
        "gate" => gate::comparisons(&bench().await?),
        "search" => gate::searches(&bench().await?),
        _ => anyhow::bail!("the parts are {PARTS} and cpu"),
    }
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
    let graph = GraphBuilder::default();
    let operands = ["a", "b"].map(|name| graph.input(name, dtype, [size, size]));
    graph.op("Gemm", operands).output("c");
    graph.definition()
}

fn geometric_mean(values: &[f64]) -> f64 {
    (values.iter().map(|value| value.ln()).sum::<f64>() / values.len() as f64).exp()
}

fn median(values: Vec<f64>) -> f64 {
    quantile(values, 0.5)
}

fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[(values.len() as f64 * share) as usize]
}

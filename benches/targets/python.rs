//! The installed Python package against the Rust client, on one server. They take turns, so that both meet the same machine.

use anyhow::{Context, Result};
use telegpu_client::{Client, DType};

use crate::child::Child;
use crate::latency::{resident_launch, sample};
use crate::transfers::upload_speed;
use crate::{Bench, backend, connect, median, operands, report, square_gemm};

const ROUNDS: usize = 7;
const SIZE: u64 = 512;

pub async fn run(bench: &Bench) -> Result<()> {
    for same_host in [false, true] {
        let gpu = connect(&bench.daemon.address, same_host).await?;
        let transport = gpu.transport().to_string();
        let python = &mut Child::python_with("python_client.py", &[&bench.daemon.address, &transport])?;

        let launch = resident_launch(&gpu)?;
        let graph = gpu.build_graph(&square_gemm(DType::F32, SIZE))?;
        let [a, b] = operands(DType::F32, SIZE)?;
        let (a, b) = (gpu.upload(&a)?, gpu.upload(&b)?);
        let function = async || {
            let made = graph.launch().input("a", &a).input("b", &b).resident()?;
            Ok(made.get("c").context("no output")?.ready().await?)
        };
        launches(&gpu, python, "graph", async || Ok(launch().await.map(drop)?)).await?;
        launches(&gpu, python, "frozen-function", function).await?;
        launches(&gpu, python, "operator", async || Ok(gpu.gemm(&a, &b).resident()?.ready().await?)).await?;
        uploads(&gpu, python).await?;
    }
    Ok(())
}

async fn launches(
    gpu: &Client,
    python: &mut Child,
    kind: &str,
    mut once: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    let count = if backend() == "cpu" { 40 } else { 2000 };
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(median(sample(count, &mut once).await?));
        theirs.push(python.ask(&format!("launch {kind} {count}"))?);
    }
    let (rust, python) = (median(ours), median(theirs));
    report(
        &format!("a launch from Python, as {kind}, by {}", gpu.transport()),
        format!("{:.1} µs more ({python:.1} against {rust:.1} µs)", python - rust),
        "≤ 15 µs more than from Rust",
        python - rust <= 15.0,
    );
    Ok(())
}

async fn uploads(gpu: &Client, python: &mut Child) -> Result<()> {
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(upload_speed(gpu).await?);
        theirs.push(python.ask("upload")?);
    }
    let (rust, python) = (median(ours), median(theirs));
    report(
        &format!("256 MiB up from Python, by {}", gpu.transport()),
        format!("{:.2}× ({python:.1} against {rust:.1} GB/s)", python / rust),
        "≥ 0.9× the rate from Rust",
        python >= 0.9 * rust,
    );
    Ok(())
}

//! Pipelined GEMM commands against the same products in PyTorch or NumPy.

use anyhow::Result;
use telegpu_client::DType::{self, BF16, F16, F32};

use crate::child::Child;
use crate::pipeline::seconds_for;
use crate::{Bench, median, operands, report};

/// The two sides take turns, since a card that warms up slows down.
const ROUNDS: usize = 7;

pub async fn run(bench: &Bench) -> Result<()> {
    let mut peers = Child::peers()?;
    for (dtype, size, count) in [
        (BF16, 4096, 1200),
        (BF16, 8192, 150),
        (F16, 4096, 1200),
        (F16, 8192, 150),
        (F32, 4096, 60),
        (F32, 8192, 8),
    ] {
        let peer = || peers.ask(&format!("torch_gemm {dtype} {size} {count}"));
        compare(bench, (dtype, size, count), "PyTorch", peer, 0.98).await?;
    }
    Ok(())
}

pub async fn on_cpu(bench: &Bench) -> Result<()> {
    let mut peers = Child::peers()?;
    compare(bench, (F32, 1024, 40), "NumPy", || peers.ask("numpy_gemm 1024 40"), 0.8).await
}

async fn compare(
    bench: &Bench,
    (dtype, size, count): (DType, u64, u32),
    name: &str,
    mut peer: impl FnMut() -> Result<f64>,
    target: f64,
) -> Result<()> {
    let inputs = operands(dtype, size)?;
    let (a, b) = (bench.gpu.upload(&inputs[0])?, bench.gpu.upload(&inputs[1])?);
    let c = bench.gpu.gemm(&a, &b).resident()?;
    let teraflops = |seconds: f64| f64::from(count) * 2.0 * (size as f64).powi(3) / seconds / 1e12;

    let mut rounds = Vec::new();
    for _ in 0..=ROUNDS {
        let seconds = seconds_for((0..count).map(|_| bench.gpu.gemm(&a, &b).write_to(&c))).await?;
        rounds.push((teraflops(seconds), teraflops(peer()?)));
    }
    let after_warm_up = |figure: fn(&(f64, f64)) -> f64| median(rounds[1..].iter().map(figure).collect());
    let (remote, local, ratio) = (
        after_warm_up(|round| round.0),
        after_warm_up(|round| round.1),
        after_warm_up(|round| round.0 / round.1),
    );
    let measured = format!("{ratio:.3}× ({remote:.3} against {local:.3} TFLOP/s)");
    report(
        &format!("pipelined {size}³ {dtype} GEMMs against {name}"),
        measured,
        &format!("≥ {target}×"),
        ratio >= target,
    );
    Ok(())
}

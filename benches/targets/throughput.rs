//! Pipelined GEMM commands against the same cuBLASLt call in this process.

use std::time::Instant;

use anyhow::Result;
use telegpu_client::DType;
use telegpu_cuda::baseline::InProcess;
use telegpu_graph::Graph;

use crate::{Bench, median, operands, square_gemm};

/// The two sides take turns, since a card that warms up slows down.
const ROUNDS: usize = 7;

pub async fn run(bench: &mut Bench) -> Result<()> {
    for (dtype, size, count) in
        [(DType::BF16, 4096, 1500), (DType::BF16, 8192, 200), (DType::F32, 4096, 100), (DType::F32, 8192, 15)]
    {
        let inputs = operands(dtype, size)?;
        let local = InProcess::new(&Graph::check(&square_gemm(dtype, size))?, &inputs)?;
        let (a, b) = (bench.gpu.upload(&inputs[0])?, bench.gpu.upload(&inputs[1])?);
        let c = bench.gpu.gemm(&a, &b).resident()?;
        let teraflops = |start: Instant| {
            f64::from(count) * 2.0 * (size as f64).powi(3) / start.elapsed().as_secs_f64() / 1e12
        };

        let mut rounds = Vec::new();
        for _ in 0..=ROUNDS {
            let start = Instant::now();
            let commands: Vec<_> =
                (0..count).map(|_| bench.gpu.gemm(&a, &b).write_to(&c)).collect::<Result<_, _>>()?;
            for command in commands {
                command.await?;
            }
            let (remote, start) = (teraflops(start), Instant::now());
            local.call(count)?;
            rounds.push((remote, teraflops(start)));
        }
        let after_warm_up = |figure: fn(&(f64, f64)) -> f64| median(rounds[1..].iter().map(figure).collect());
        let (remote, local, ratio) = (
            after_warm_up(|round| round.0),
            after_warm_up(|round| round.1),
            after_warm_up(|round| round.0 / round.1),
        );
        let measured = format!("{ratio:.3}× ({remote:.1} against {local:.1} TFLOP/s)");
        bench.record(&format!("{count} pipelined {size}³ {dtype} GEMMs"), measured, "≥ 0.95×", ratio >= 0.95);
    }
    Ok(())
}

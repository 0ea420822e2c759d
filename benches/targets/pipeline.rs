//! Small launches as separate commands, without a wait between them.

use std::collections::VecDeque;
use std::time::Instant;

use anyhow::Result;
use telegpu_client::{Client, DType, Pending};
use telegpu_cuda::baseline::InProcess;

use crate::latency::{SIZE, in_process, resident_launch};
use crate::{Bench, connect, median, operands, report};

const LAUNCHES: usize = 20_000;
const TINY: u64 = 16;
const DEPTH: usize = 64;
const ROUNDS: usize = 5;

pub async fn run(bench: &Bench) -> Result<()> {
    let clients = [bench.gpu.clone(), connect(&bench.daemon.address, true).await?];
    let what = "pipelined launches, against a local loop on one stream";
    compare(what, 0.9, &in_process(SIZE, 1)?, &clients, async |gpu| launch_rate(gpu, 1).await).await?;
    let what = "independent pipelined launches, against a local loop on four streams";
    compare(what, 0.95, &in_process(SIZE, 4)?, &clients, async |gpu| launch_rate(gpu, 8).await).await?;
    let what = "pipelined 16³ GEMMs, against a local loop of graph launches";
    compare(what, 0.8, &in_process(TINY, 1)?, &clients, tiny_gemm_rate).await
}

async fn compare(
    what: &str,
    target: f64,
    in_process: &InProcess,
    [by_tcp, by_ring]: &[Client; 2],
    rate: impl AsyncFn(&Client) -> Result<f64>,
) -> Result<()> {
    let mut rates: [Vec<f64>; 3] = Default::default();
    for _ in 0..ROUNDS {
        rates[0].push(local_rate(in_process)?);
        rates[1].push(rate(by_tcp).await?);
        rates[2].push(rate(by_ring).await?);
    }
    let [local, tcp, ring] = rates.map(median);
    let slower = tcp.min(ring);
    let measured = format!(
        "{:.2}× ({tcp:.0} a second over TCP and {ring:.0} on the same host, against {local:.0})",
        slower / local
    );
    report(what, measured, &format!("≥ {target}×"), slower >= target * local);
    Ok(())
}

pub fn local_rate(in_process: &InProcess) -> Result<f64> {
    let start = Instant::now();
    in_process.launch(LAUNCHES)?;
    Ok(LAUNCHES as f64 / start.elapsed().as_secs_f64())
}

/// The launches go round this many graphs, each with tensors of its own.
async fn launch_rate(gpu: &Client, graphs: usize) -> Result<f64> {
    let launches: Vec<_> = (0..graphs).map(|_| resident_launch(gpu)).collect::<Result<_>>()?;
    for launch in &launches {
        launch().await?;
    }
    let commands = launches.iter().cycle().take(LAUNCHES).map(|launch| launch().submit());
    Ok(LAUNCHES as f64 / seconds_for(commands).await?)
}

async fn tiny_gemm_rate(gpu: &Client) -> Result<f64> {
    let [a, b] = operands(DType::F32, TINY)?;
    let [a, b, c] = [gpu.upload(&a)?, gpu.upload(&b)?, gpu.upload(&b)?];
    gpu.gemm(&a, &b).write_to(&c)?.await?;
    let commands = (0..LAUNCHES).map(|_| gpu.gemm(&a, &b).write_to(&c));
    Ok(LAUNCHES as f64 / seconds_for(commands).await?)
}

/// Keeps `DEPTH` of the commands queued.
pub async fn seconds_for<T>(
    commands: impl Iterator<Item = telegpu_client::Result<Pending<T>>>,
) -> Result<f64> {
    let start = Instant::now();
    let mut queue = VecDeque::new();
    for command in commands {
        queue.push_back(command?);
        if queue.len() > DEPTH
            && let Some(oldest) = queue.pop_front()
        {
            oldest.await?;
        }
    }
    for command in queue {
        command.await?;
    }
    Ok(start.elapsed().as_secs_f64())
}

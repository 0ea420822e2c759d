//! What a long graph costs its neighbours, and what large scratch costs its owner. With `--cpu` it runs on the CPU back end,
//! with small shapes.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use telegpu_client::{Client, DType, Graph, GraphBuilder, Tensor, Value};

use crate::lab::Lab;
use crate::{Bench, backend, memory, operands, quantile, report};

const PERIOD: Duration = Duration::from_secs(3);
const LONG_GRAPH: Duration = Duration::from_millis(50);

/// One link of a chain, from the latest value and the bound input.
type Link = for<'g> fn(Value<'g>, Value<'g>) -> Value<'g>;

/// A chain of steps that are not fused, which overwrites its own result.
struct Chain {
    graph: Graph,
    result: Tensor,
}

impl Chain {
    async fn new(gpu: &Client, x: &Tensor, steps: usize, link: Link) -> Result<Self> {
        let builder = GraphBuilder::default();
        builder.no_fuse(true);
        let x = builder.bound("x", x);
        (0..steps).fold(x, |latest, _| link(latest, x)).output("y");
        let graph = gpu.build_graph(&builder)?;
        let result = graph.launch().resident()?.remove("y").context("no result")?;
        let chain = Self { graph, result };
        chain.run().await?;
        Ok(chain)
    }

    /// Returns the time on the device.
    async fn run(&self) -> Result<Duration> {
        Ok(self.graph.launch().output("y", &self.result).await?.run.device_time)
    }

    /// Runs it again and again for a period, and returns the seconds that each call took.
    async fn calls(&self, pause: Duration) -> Result<Vec<f64>> {
        let end = Instant::now() + PERIOD;
        let mut times = Vec::new();
        while Instant::now() < end {
            let sent = Instant::now();
            self.run().await?;
            times.push(sent.elapsed().as_secs_f64());
            if !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
        }
        Ok(times)
    }
}

pub async fn beside() -> Result<()> {
    let lab = Lab::start(backend(), "", &["looper", "caller"]);
    let connect = async |user| lab.options(user).same_host(false).connect(&lab.daemon.address).await;
    let looper = connect("looper").await?;
    let caller = connect("caller").await?;
    let small = caller.upload(&operands(DType::F32, 64)?[0])?;
    let call = Chain::new(&caller, &small, 60, |latest, x| latest + x).await?;

    let [product, elementwise] = if backend() == "cpu" { [192, 256] } else { [4096, 8192] };
    // The factor keeps the values from overflowing, since infinities would let the card run at a higher clock.
    let kinds: [(&str, u64, Link); 2] = [
        ("large GEMMs", product, |latest, x| latest.gemm(x, x).with("alpha", 0.01)),
        ("elementwise work", elementwise, |latest, x| latest + x),
    ];
    for (kind, size, link) in kinds {
        let x = looper.upload(&operands(DType::BF16, size)?[0])?;
        let ten_steps = Chain::new(&looper, &x, 10, link).await?.run().await?;
        let long =
            Chain::new(&looper, &x, (10.0 * LONG_GRAPH.div_duration_f64(ten_steps)) as usize, link).await?;
        let alone = long.calls(Duration::ZERO).await?;
        let (shared, calls) =
            tokio::try_join!(long.calls(Duration::ZERO), call.calls(Duration::from_millis(1)))?;
        let rate = |times: &[f64]| times.len() as f64 / times.iter().sum::<f64>();
        let kept = rate(&shared) / rate(&alone);
        let p99 = quantile(calls, 0.99) * 1e3;
        report(
            &format!("a call of 60 small kernels beside a loop of 50 ms graphs of {kind}"),
            format!("p99 {p99:.2} ms; the loop keeps {:.1}% of {:.1} a second", 100.0 * kept, rate(&alone)),
            "≤ 2.5 ms; ≥ 90%",
            p99 <= 2.5 && kept >= 0.9,
        );
    }
    Ok(())
}

pub async fn scratch(bench: &Bench) -> Result<()> {
    const LAUNCHES: usize = 10;
    let gib: i64 = if backend() == "cpu" { 3 } else { 20 };
    let builder = GraphBuilder::default();
    builder.no_fuse(true);
    let x = builder.bound("x", &bench.gpu.upload(&operands(DType::F32, 512)?[0])?);
    x.expand(builder.ints(&[gib << 10, 1, 1])).reduce_max(&[1, 2]).output("y");
    let graph = bench.gpu.build_graph(&builder)?;
    let counters = async || memory::device(bench).await?.cache.context("no report");
    let before = counters().await?;
    let mut overheads = Vec::new();
    for _ in 0..LAUNCHES {
        let sent = Instant::now();
        let device_time = graph.launch().await?.run.device_time;
        overheads.push(sent.elapsed().saturating_sub(device_time).as_secs_f64() * 1e3);
    }
    let after = counters().await?;
    let plans = after.misses - before.misses;
    let instantiations = after.instantiations - before.instantiations;
    report(
        &format!("{LAUNCHES} launches of a graph with {gib} GiB of scratch"),
        format!(
            "{plans} plan and {instantiations} instantiation; {:.2} ms beside the device's time",
            quantile(overheads, 0.5)
        ),
        "one of each",
        plans == 1 && instantiations == 1,
    );
    Ok(())
}

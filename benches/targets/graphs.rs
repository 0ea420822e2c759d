//! What a graph saves, and what changing one costs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use telegpu_client::inspection::EditEffect;
use telegpu_client::{Client, DType, GraphBuilder, GraphDef, HostTensor, NodeDef, Options};
use telegpu_cuda::baseline::InProcess;
use telegpu_graph::Graph;

use crate::latency::{sample, tcp_round_trips};
use crate::{Bench, median, operands, report};

const NODES: usize = 100;
const SIZE: u64 = 64;
const SAMPLES: usize = 300;

/// Small GEMMs, which no fusing can merge.
fn chain() -> GraphDef {
    let graph = GraphBuilder::default();
    let mut latest = graph.input("0", DType::F32, [SIZE, SIZE]);
    let weight = graph.input("w", DType::F32, [SIZE, SIZE]);
    for node in 1..=NODES {
        latest = graph.op("Gemm", [latest, weight]).with("alpha", 0.2).named(&node.to_string());
    }
    latest.output(&NODES.to_string());
    graph.definition()
}

async fn launch_time(gpu: &Client) -> Result<f64> {
    let ([x, w], graph) = (operands(DType::F32, SIZE)?, gpu.build_graph(&chain())?);
    let (y, x, w) = (gpu.upload(&x)?, gpu.upload(&x)?, gpu.upload(&w)?);
    let launch = || graph.launch().input("0", &x).input("w", &w).output(NODES.to_string(), &y);
    Ok(median(sample(SAMPLES, async || Ok(launch().await.map(drop)?)).await?))
}

pub async fn launching(bench: &Bench) -> Result<()> {
    let inputs = operands(DType::F32, SIZE)?;
    let in_process = InProcess::new(&Graph::check(&chain())?, &inputs, 1)?;
    let local = median(sample(SAMPLES, async || Ok(in_process.launch(1)?)).await?);
    let gpu = bench.gpu.clone();
    let network = median(tcp_round_trips(SAMPLES).await?);
    let (x, w, y) = (gpu.upload(&inputs[0])?, gpu.upload(&inputs[1])?, gpu.upload(&inputs[1])?);
    let graph = gpu.build_graph(&chain())?;
    let launch = || graph.launch().input("0", &x).input("w", &w).output(NODES.to_string(), &y);
    let over_tcp = launch_time(&gpu).await?;
    let [whole, sleeping] = [
        launch_time(&Options::default().connect(&bench.daemon.address).await?).await?,
        launch_time(
            &Options::default().same_host(false).spin(Duration::ZERO).connect(&bench.daemon.address).await?,
        )
        .await?,
    ];
    let connection = gpu.connection();
    let empty_call = median(sample(SAMPLES, async || Ok(connection.server_info().await.map(drop)?)).await?);

    let one_by_one = async || {
        for _ in 0..NODES {
            gpu.gemm(&x, &w).alpha(0.2).write_to(&y)?.await?;
        }
        Ok(())
    };
    let calls = median(sample(SAMPLES / 3, one_by_one).await?);
    report(
        "100 GEMMs of 64³ as one graph, against 100 awaited calls",
        format!("{:.1}× faster ({over_tcp:.0} against {calls:.0} µs, both over TCP)", calls / over_tcp),
        "≥ 10×",
        calls / over_tcp >= 10.0,
    );
    let allowed = 1.1 * local + network;
    let measured = format!(
        "{whole:.0} µs with a default client ({over_tcp:.0} over TCP, and {sleeping:.0} if that client sleeps), against 1.1 × {local:.0} in process + {network:.0} for TCP = {allowed:.0}; an empty call takes {empty_call:.0}"
    );
    report(
        "100 GEMMs of 64³ as one graph, against that graph in process",
        measured,
        "no more",
        whole <= allowed,
    );

    // The same nodes either way: an edge that data does not imply changes the topology.
    graph
        .edit()
        .add_node(NodeDef::new("aside", "Relu", ["w"]))
        .set_outputs([NODES.to_string(), "aside".into()])
        .await?;
    let mut costs = Vec::new();
    for effect in [EditEffect::UpdatedInPlace, EditEffect::InstantiatedAgain] {
        let (mut in_worker, mut at_client) = (Vec::new(), Vec::new());
        for round in 0..SAMPLES {
            launch().await?;
            let edit = match effect {
                EditEffect::UpdatedInPlace => graph.edit().set("50", "alpha", 0.1 + round as f64 / 1e4),
                _ if round % 2 == 0 => graph.edit().add_edge("50", "aside"),
                _ => graph.edit().remove_edge("50", "aside"),
            };
            let start = Instant::now();
            let edited = edit.await?;
            at_client.push(start.elapsed().as_secs_f64() * 1e6);
            ensure!(edited.effect == effect, "the edit was {:?}", edited.effect);
            in_worker.push(edited.time.as_secs_f64() * 1e6);
        }
        costs.push([median(in_worker), median(at_client)]);
    }
    let [[update, seen_update], [anew, seen_anew]] = [costs[0], costs[1]];
    let measured = format!(
        "{:.2}× ({update:.0} against {anew:.0} µs in the worker; {seen_update:.0} against {seen_anew:.0} at the client)",
        update / anew
    );
    report(
        "changing one scalar of that graph, against instantiating it again",
        measured,
        "≤ 1/3",
        update <= anew / 3.0,
    );
    Ok(())
}

pub async fn shapes(bench: &Bench) -> Result<()> {
    const CACHE_MIB: f64 = 2048.0;
    let builder = GraphBuilder::default();
    let weight = builder.bound("w", &bench.gpu.upload(&operands(DType::F16, 256)?[0])?);
    let rows =
        builder.op("ConstantOfShape", [builder.input("shape", DType::I64, [2])]).with("dtype", DType::F16);
    (rows + weight.slice(0, 0, 1)).matmul(weight).softmax(-1).reduce_max(&[0]).output("y");
    let graph = bench.gpu.build_graph(&builder)?;
    let mut footprints = vec![crate::memory::footprint(bench).await?];
    for rows in 1..=10_000_i64 {
        graph.launch().input("shape", HostTensor::new([2], [rows, 256])?).await?;
        if rows % 5000 == 0 {
            footprints.push(crate::memory::footprint(bench).await?);
        }
    }
    let device = crate::memory::device(bench).await?;
    let (used, plans) = (
        device.memory.unwrap_or_default().used_bytes as f64 / f64::from(1 << 20),
        device.cache.unwrap_or_default().plans,
    );
    let (taken, host) = (footprints[2].1 - footprints[0].1, footprints[2].0 - footprints[1].0);
    let measured = format!(
        "{plans} plans in {used:.0} MiB; {taken:.0} MiB taken from the driver; host {host:+.0} MiB over the second half"
    );
    report("10,000 different shapes", measured, "in use ≤ the cache's 2048 MiB", used <= CACHE_MIB + 1.0);
    Ok(())
}

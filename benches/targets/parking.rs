//! Parking 8 GiB and bringing it back, beside a bystander. With `--cpu` it runs on the CPU back end, with an eighth of that.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use telegpu_client::{Client, DType, Graph, GraphBuilder, HostTensor, Options, Tensor};

use crate::child::Child;
use crate::lab::Lab;
use crate::latency::{resident_launch, sample};
use crate::memory::host_mib;
use crate::transfers::random;
use crate::{Bench, backend, connect, median, operands, quantile, report};

const FEW_TENSORS: u64 = 8;
/// A model in training has about this many, with its gradients and its optimiser's state.
const MANY_TENSORS: u64 = 2048;
const ROUNDS: usize = 3;

fn total_bytes() -> u64 {
    if backend() == "cpu" { 1 << 30 } else { 8 << 30 }
}

/// A lease that holds most of the device, and another that needs as much.
struct Scene {
    lab: Lab,
    values: HostTensor,
    tensors: Vec<Tensor>,
    /// It reads a few values of each tensor, so that all of them must come back.
    reader: Graph,
    /// It makes one tensor as large as all of those.
    filler: Graph,
}

/// One move, and what it cost others.
struct Move {
    gigabytes_per_second: f64,
    bystander_ms: Vec<f64>,
    extra_host_mib: f64,
}

impl Scene {
    async fn new(count: u64, flags: &str) -> Result<Self> {
        let flags = format!("--device-memory {} --park-after 0s {flags}", total_bytes() * 5 / 4);
        let lab = Lab::start(backend(), &flags, &["idle", "newcomer", "bystander"]);
        let builder = GraphBuilder::default();
        let shape = builder.ints(&[(total_bytes() / 4) as i64]);
        builder.op("Expand", [builder.input("x", DType::F32, [1]), shape]).output("y");
        let filler = lab.client("newcomer").await.build_graph(&builder)?;
        fill(&filler).await?;

        let idle = lab.client("idle").await;
        let values = random((total_bytes() / count) as usize)?;
        let mut tensors = Vec::new();
        for _ in 0..count {
            idle.drain(8).await?;
            tensors.push(idle.upload(&values)?);
        }
        let builder = GraphBuilder::default();
        for (index, tensor) in tensors.iter().enumerate() {
            builder.bound(&format!("x{index}"), tensor).slice(0, 0, 64).output(&format!("y{index}"));
        }
        let reader = idle.build_graph(&builder)?;
        reader.launch().await?;
        Ok(Self { lab, values, tensors, reader, filler })
    }

    /// Has the idle lease parked and brought back, and checks its values.
    async fn there_and_back(&self) -> Result<[Move; 2]> {
        // A lease counts as idle only after a time that grows with its size.
        tokio::time::sleep(Duration::from_secs_f64(0.2 + total_bytes() as f64 / 2e9)).await;
        let there = self.watch(fill(&self.filler)).await?;
        let usage = self.lab.connection("idle").usage().await?;
        ensure!(usage.leases[0].parked_bytes == total_bytes(), "the lease was not parked");
        let back = self.watch(async { Ok(self.reader.launch().await.map(drop)?) }).await?;
        let last = self.tensors.last().context("the lease has no tensor")?;
        ensure!(last.download().await? == self.values, "a tensor came back changed");
        Ok([there, back])
    }

    async fn watch(&self, work: impl Future<Output = Result<()>>) -> Result<Move> {
        let worker = self.lab.connection("idle").devices().await?[0].worker_pid;
        let processes = [self.lab.daemon.child.id(), worker];
        let host_memory = move || anyhow::Ok(host_mib(&processes)? + page_cache_mib()?);
        let [is_on, is_over] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
        let options = self.lab.options("bystander").same_host(false);
        let calls = (options, self.lab.daemon.address.clone(), is_on.clone(), is_over.clone());
        let bystander = std::thread::spawn(move || keep_calling(calls.0, &calls.1, &calls.2, &calls.3));
        tokio::time::sleep(Duration::from_millis(300)).await;
        let before = host_memory()?;
        let gauge = std::thread::spawn({
            let is_over = is_over.clone();
            move || {
                let mut peak = before;
                while !is_over.load(Relaxed) {
                    peak = peak.max(host_memory()?);
                    std::thread::sleep(Duration::from_millis(50));
                }
                anyhow::Ok(peak)
            }
        });
        is_on.store(true, Relaxed);
        let start = Instant::now();
        let outcome = work.await;
        let seconds = start.elapsed().as_secs_f64();
        is_over.store(true, Relaxed);
        outcome?;
        Ok(Move {
            gigabytes_per_second: total_bytes() as f64 / seconds / 1e9,
            bystander_ms: bystander.join().ok().context("the bystander panicked")??,
            extra_host_mib: gauge.join().ok().context("the gauge panicked")?? - before,
        })
    }
}

async fn fill(filler: &Graph) -> Result<()> {
    let made = filler.launch().input("x", HostTensor::new([1], [1.0_f32])?).resident()?;
    Ok(made.get("y").context("no output")?.ready().await?)
}

/// Returns the times of its calls, in ms. Their operands travel inline, so they need the copies' arena and new memory too.
#[tokio::main(flavor = "current_thread")]
async fn keep_calling(
    options: Options,
    address: &str,
    is_on: &AtomicBool,
    is_over: &AtomicBool,
) -> Result<Vec<f64>> {
    let gpu = options.connect(address).await?;
    let [a, b] = operands(DType::F32, 64)?;
    let mut times = Vec::new();
    while !is_over.load(Relaxed) {
        let counts = is_on.load(Relaxed);
        let start = Instant::now();
        gpu.gemm(&a, &b).await?;
        times.extend(counts.then(|| start.elapsed().as_secs_f64() * 1e3));
    }
    gpu.close().await?;
    Ok(times)
}

fn page_cache_mib() -> Result<f64> {
    let table = std::fs::read_to_string("/proc/meminfo")?;
    let kib = table.lines().find_map(|line| line.strip_prefix("Cached:")?.split_whitespace().next());
    Ok(kib.context("no page cache is reported")?.parse::<f64>()? / 1024.0)
}

/// The bystander waits for each answer, so a stall would hardly show in its percentiles.
fn report_bystander(what: &str, moves: &[&Move]) {
    let times = Vec::from_iter(moves.iter().flat_map(|each| each.bystander_ms.iter().copied()));
    let worst = times.iter().copied().fold(0.0, f64::max);
    let p99 = quantile(times.clone(), 0.99);
    let measured = format!("{p99:.2} ms (median {:.2}, worst {worst:.1})", median(times));
    report(
        &format!("a bystander's p99 during {what}"),
        measured,
        "≤ 3 ms; worst ≤ 100",
        p99 <= 3.0 && worst <= 100.0,
    );
}

pub async fn to_memory() -> Result<()> {
    let few = rounds_through_memory(FEW_TENSORS).await?;
    let many = rounds_through_memory(MANY_TENSORS).await?;
    let mut peers = (backend() != "cpu").then(Child::peers).transpose()?;
    report_rounds(&few, ["parking 8 GiB in host memory", "bringing it back"], &mut peers)?;
    report_rounds(
        &many,
        [&format!("parking it as {MANY_TENSORS} tensors"), "bringing those back"],
        &mut peers,
    )
}

async fn rounds_through_memory(tensors: u64) -> Result<Vec<[Move; 2]>> {
    let scene = Scene::new(tensors, "").await?;
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push(scene.there_and_back().await?);
    }
    Ok(rounds)
}

fn report_rounds(rounds: &[[Move; 2]], names: [&str; 2], peers: &mut Option<Child>) -> Result<()> {
    for (way, (what, direction)) in names.into_iter().zip(["down", "up"]).enumerate() {
        let moves = Vec::from_iter(rounds.iter().map(|round| &round[way]));
        let ours = median(moves.iter().map(|each| each.gigabytes_per_second).collect());
        let mut pinned_seconds =
            || peers.as_mut().map_or(Ok(f64::NAN), |peers| peers.ask(&format!("pinned_copy {direction}")));
        let pinned =
            (1_u64 << 30) as f64 / median((0..5).map(|_| pinned_seconds()).collect::<Result<_>>()?) / 1e9;
        let measured = format!("{:.2}× ({ours:.1} against {pinned:.1} GB/s)", ours / pinned);
        report(&format!("{what}, against a pinned copy"), measured, "≥ 0.25×", ours >= 0.25 * pinned);
        report_bystander(what, &moves);
    }
    Ok(())
}

pub async fn to_disk() -> Result<()> {
    let scene = Scene::new(FEW_TENSORS, "--park-memory 0 --state state").await?;
    let mut plain = Vec::new();
    let mut rounds = Vec::new();
    for _ in 0..2 {
        plain.push(plain_write(&scene)?);
        rounds.push(scene.there_and_back().await?);
    }
    let mean = |speeds: Vec<f64>| speeds.iter().sum::<f64>() / speeds.len() as f64;
    let [there, back] =
        [0, 1].map(|way| mean(rounds.iter().map(|round| round[way].gigabytes_per_second).collect()));
    let plain = mean(plain);
    let measured =
        format!("{:.2}× ({there:.2} against {plain:.2} GB/s; it comes back at {back:.2})", there / plain);
    report(
        "parking 8 GiB on disk, against a plain sequential write",
        measured,
        "≥ 0.7×",
        there >= 0.7 * plain,
    );
    let moves = Vec::from_iter(rounds.iter().flatten());
    let extra = moves.iter().map(|each| each.extra_host_mib).fold(0.0, f64::max);
    report(
        "the extra host memory for that, with the page cache",
        format!("{extra:.0} MiB"),
        "< 512 MiB",
        extra < 512.0,
    );
    report_bystander("the moves to and from the disk", &moves);
    Ok(())
}

/// Writes as many bytes to one file beside the state folder, syncs it, and returns the GB/s.
fn plain_write(scene: &Scene) -> Result<f64> {
    let path = scene.lab.folder.path().join("plain");
    let start = Instant::now();
    let mut file = File::create(&path)?;
    for _ in &scene.tensors {
        scene.values.bytes().chunks(16 << 20).try_for_each(|block| file.write_all(block))?;
    }
    file.sync_all()?;
    let seconds = start.elapsed().as_secs_f64();
    std::fs::remove_file(path)?;
    Ok(total_bytes() as f64 / seconds / 1e9)
}

/// Each round has new servers, since two of the same kind differ by a few percent for as long as they run.
pub async fn latency_with_state() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let state = folder.path().to_str().context("the folder's name is not text")?;
    let count = if backend() == "cpu" { 40 } else { 4000 };
    let mut medians: [[Vec<f64>; 2]; 2] = Default::default();
    for _ in 0..5 {
        for (has_state, flags) in [&[][..], &["--state", state]].into_iter().enumerate() {
            let bench = Bench::with_flags(backend(), flags).await?;
            let clients: [Client; 2] = [bench.gpu.clone(), connect(&bench.daemon.address, true).await?];
            for (gpu, medians) in clients.into_iter().zip(&mut medians) {
                let launch = resident_launch(&gpu)?;
                medians[has_state].push(median(sample(count, async || Ok(launch().await.map(drop)?)).await?));
                gpu.close().await?;
            }
        }
    }
    for (way, medians) in ["over TCP", "on the same host"].into_iter().zip(medians) {
        let [without, with] = medians.map(median);
        let measured = format!("{:.2}× ({with:.1} against {without:.1} µs)", with / without);
        report(
            &format!("launch and wait {way} with `--state`, against without"),
            measured,
            "≤ 1.05×",
            with <= 1.05 * without,
        );
    }
    Ok(())
}

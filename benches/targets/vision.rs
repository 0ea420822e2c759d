//! Models of images and of speech against PyTorch, on the device and served.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::Value;
use telegpu_client::{DType, HostTensor, Model};

use crate::child::Child;
use crate::latency::sample;
use crate::process::command;
use crate::{Bench, median, report};

const PEERS: &str = "vision_peers.py";
const IMAGE: &[u64] = &[3, 224, 224];
/// Each has its name in `scripts/vision_peers.py`, its title, and the shape of one input.
const NETWORKS: [(&str, &str, &[u64]); 4] = [
    ("resnet", "ResNet-50", IMAGE),
    ("mobilenet", "MobileNetV3", IMAGE),
    ("vit", "ViT-B/16", IMAGE),
    ("whisper", "Whisper-small's encoder", &[80, 3000]),
];
const FULL_BATCH: u64 = 64;
const BATCHES: [u64; 2] = [1, FULL_BATCH];
/// Tuning is over once it has made no trial for this long.
const QUIET: Duration = Duration::from_millis(600);

/// The exports and PyTorch's compilations take minutes in all, so they run side by side.
pub async fn on_device() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = |name: &str| folder.path().join(name).with_extension("onnx");
    let cases =
        Vec::from_iter(NETWORKS.into_iter().flat_map(|network| BATCHES.map(|batch| (network, batch))));
    let mut questions =
        Vec::from_iter(cases.iter().map(|((name, ..), batch)| format!("prepare {name} {batch}")));
    questions.extend(NETWORKS.map(|(name, ..)| format!("export {name} {}", file(name).display())));
    let mut peers = Vec::new();
    for question in questions {
        let mut peer = Child::python(PEERS)?;
        peer.tell(&question)?;
        peers.push(peer);
    }
    peers.iter_mut().try_for_each(|peer| peer.answer().map(drop))?;

    let bench = Bench::start("cuda").await?;
    for (((name, title, shape), batch), mut peer) in cases.into_iter().zip(peers) {
        let own = device_seconds(&bench, &file(name), &made_up(DType::F32, batch, shape)?).await? * 1e6;
        let theirs = peer.ask(&format!("graphed {name} {batch}"))? * 1e6;
        let measured = format!("{:.2}× ({own:.0} against {theirs:.0} µs)", own / theirs);
        let what = format!("device time of {title} at batch {batch}, against `torch.compile`");
        report(&what, measured, "≤ 1.05×", own <= 1.05 * theirs);
    }
    Ok(())
}

pub async fn served() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("resnet.onnx");
    Child::python(PEERS)?.ask(&format!("export pixels {}", file.display()))?;
    std::fs::write(
        file.with_extension("toml"),
        format!("precision = 'f16'\n[batching]\nmax_batch_size = {FULL_BATCH}\n"),
    )?;
    let eager = Child::python(PEERS)?.ask("eager resnet")? * 1e6;
    let bench =
        Bench::with_flags("cuda", &["--models", folder.path().to_str().context("the path is not UTF-8")?])
            .await?;

    let model = bench.gpu.connection().model("resnet");
    let image = made_up(DType::U8, 1, IMAGE)?;
    let call = async || Ok(model.infer().input("x", &image).await.map(drop)?);
    until_tuned(&bench, &call).await?;
    let own = median(sample(1000, &call).await?);
    let measured = format!("{:.2}× ({own:.0} against {eager:.0} µs)", eager / own);
    report(
        "a whole call of ResNet-50 for one image, against eager PyTorch",
        measured,
        "≥ 4×",
        eager >= 4.0 * own,
    );

    let resident =
        FULL_BATCH as f64 / device_seconds(&bench, &file, &made_up(DType::U8, FULL_BATCH, IMAGE)?).await?;
    let load =
        "bench model resnet --json --no-same-host --clients 16 --depth 8 --warmup 2s --duration 4s --server";
    let output = command("telegpu").args(load.split(' ')).arg(&bench.daemon.address).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let figures: Value = serde_json::from_slice(&output.stdout)?;
    let [rate, batch] = [&figures["requests_per_second"], &figures["batch_size"]["mean"]].map(Value::as_f64);
    let (rate, batch) = rate.zip(batch).context("the report lacks a figure")?;
    let measured = format!(
        "{:.0}% ({rate:.0} of {resident:.0} images a second; batches of {batch:.1})",
        100.0 * rate / resident
    );
    report(
        "128 requests in flight, against the rate on resident batches of 64",
        measured,
        "≥ 60%",
        rate >= 0.6 * resident,
    );
    Ok(())
}

fn made_up(dtype: DType, batch: u64, shape: &[u64]) -> Result<HostTensor> {
    let shape = [&[batch], shape].concat();
    let range = if dtype == DType::U8 { 0.0..256.0 } else { -1.0..1.0_f32 };
    let mut random = SmallRng::seed_from_u64(batch);
    let values = Vec::from_iter((0..shape.iter().product()).map(|_| random.random_range(range.clone())));
    Ok(HostTensor::new(shape, values)?.cast(dtype)?)
}

/// Returns the median time of a run in f16, with the input and the output on the device.
async fn device_seconds(bench: &Bench, file: &Path, input: &HostTensor) -> Result<f64> {
    let graph = bench.gpu.load_model(&Model::from_onnx(file, true)?.with_precision(DType::F16)?)?;
    let input = bench.gpu.upload(input)?;
    let output = graph.launch().input("x", &input).resident()?.remove("y").context("no output")?;
    let launch =
        async || anyhow::Ok(graph.launch().input("x", &input).output("y", &output).await?.run.device_time);
    launch().await?;
    until_tuned(bench, &async || launch().await.map(drop)).await?;
    let mut times = Vec::new();
    for _ in 0..20 {
        times.push(launch().await?.as_secs_f64());
    }
    Ok(median(times))
}

async fn until_tuned(bench: &Bench, work: &impl AsyncFn() -> Result<()>) -> Result<()> {
    let mut earlier = None;
    loop {
        let start = Instant::now();
        while start.elapsed() < QUIET {
            work().await?;
        }
        let trials = crate::memory::device(bench).await?.cache.unwrap_or_default().trials;
        if earlier.replace(trials) == Some(trials) {
            return Ok(());
        }
    }
}

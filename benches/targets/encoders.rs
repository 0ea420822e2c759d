//! Encoders against `torch.compile` on a GPU, and against ONNX Runtime on the CPU.

use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use telegpu_client::{DType, Graph, HostTensor, Model};

use crate::child::Child;
use crate::{Bench, median, report};

const SAMPLES: usize = 30;

/// `name` is an encoder of `scripts/encoder_peers.py`, and each shape has a batch and a length.
pub async fn run(name: &str, shapes: &[[u64; 2]]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("model.onnx");
    Child::python("encoder_peers.py")?.ask(&format!("export {name} {}", file.display()))?;
    let model = Model::from_onnx(&file, true)?.with_precision(DType::F16)?;
    let kernel_cache = folder.path().join("kernels");
    let mut peers = Child::python("encoder_peers.py")?;

    let [batch, length] = shapes[0];
    let theirs =
        peers.ask(&format!("cold_start {name} {batch} {length} {}/torch", folder.path().display()))?;
    let (.., cold) = first_launch(&model, &kernel_cache, shapes[0]).await?;
    let measured = format!("{:.2}× ({cold:.2} against {theirs:.1} s)", cold / theirs);
    let what = format!("the first launch of `{name}` with an empty kernel cache");
    report(&what, measured, "≤ 0.2×", cold <= 0.2 * theirs);
    let (_bench, graph, warm) = first_launch(&model, &kernel_cache, shapes[0]).await?;
    let what = format!("the first launch of `{name}` with a full kernel cache");
    report(&what, format!("{warm:.2} s"), "≤ 1 s", warm <= 1.0);

    for &[batch, length] in shapes {
        let mut times = Vec::new();
        for _ in 0..SAMPLES {
            times.push(device_seconds(&graph, [batch, length]).await?);
        }
        let own = median(times) * 1e6;
        let eager = peers.ask(&format!("graphed eager {name} {batch} {length}"))? * 1e6;
        let compiled = peers.ask(&format!("graphed compiled {name} {batch} {length}"))? * 1e6;
        let measured = format!(
            "{:.2}× ({own:.0} µs, against {compiled:.0} compiled and {eager:.0} eager)",
            own / compiled
        );
        report(&format!("device time of `{name}` at {batch}×{length}"), measured, "≤ 1×", own <= compiled);
    }
    Ok(())
}

pub async fn on_cpu(bench: &Bench) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("model.onnx");
    let mut peer = Child::python("onnxruntime_peer.py")?;
    peer.ask(&format!("download {}", file.display()))?;
    let graph = bench.gpu.load_model(&Model::from_onnx(&file, true)?)?;
    let ones = HostTensor::new([8, 128], vec![1_i64; 8 * 128])?;
    let inputs = ["input_ids", "attention_mask", "token_type_ids"];
    let launch = || inputs.iter().fold(graph.launch(), |launch, &name| launch.input(name, &ones));
    let mut rounds = Vec::new();
    for _ in 0..5 {
        let mut times = Vec::new();
        for _ in 0..9 {
            times.push(launch().await?.run.device_time.as_secs_f64());
        }
        rounds.push([median(times), peer.ask(&format!("run {} 8 128", file.display()))?]);
    }
    let [own, theirs] = [0, 1].map(|side| median(rounds.iter().map(|round| round[side] * 1e3).collect()));
    let measured = format!("{:.2}× ({own:.0} against {theirs:.0} ms)", own / theirs);
    report("MiniLM-L6 at 8×128 against ONNX Runtime", measured, "≤ 2×", own <= 2.0 * theirs);
    Ok(())
}

/// Starts a server, loads the model, and returns the seconds from its first launch to the reply.
async fn first_launch(model: &Model, kernel_cache: &Path, shape: [u64; 2]) -> Result<(Bench, Graph, f64)> {
    let kernel_cache = kernel_cache.to_str().context("the path is not UTF-8")?;
    let bench = Bench::with_flags("cuda", &["--kernel-cache", kernel_cache]).await?;
    let graph = bench.gpu.load_model(model)?;
    bench.gpu.drain(0).await?;
    let start = Instant::now();
    device_seconds(&graph, shape).await?;
    Ok((bench, graph, start.elapsed().as_secs_f64()))
}

async fn device_seconds(graph: &Graph, shape: [u64; 2]) -> Result<f64> {
    let count = (shape[0] * shape[1]) as i64;
    let ids = HostTensor::new(shape, Vec::from_iter((0..count).map(|token| 1000 + token * 7919 % 29_000)))?;
    let mask = HostTensor::new(shape, vec![1_i64; count as usize])?;
    let launch = graph.launch().input("input_ids", ids).input("attention_mask", mask);
    Ok(launch.await?.run.device_time.as_secs_f64())
}

//! Texts over HTTP, against sentence-transformers in process. With `--cpu`, both compute in f32 and do less.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use telegpu_client::{Connection, HostTensor};

use crate::child::Child;
use crate::process::command;
use crate::{Bench, backend, median, report};

const SENTENCE_TOKENS: u64 = 16;
const LONGEST: u64 = 512;
const ON_GPU: Effort = Effort { count: 2048, clients: 64, batch_sizes: &[32, 64, 128, 256], rounds: 2 };
const ON_CPU: Effort = Effort { count: 16, clients: 2, batch_sizes: &[1, 4], rounds: 1 };

struct Effort {
    /// How many texts sentence-transformers gets at once.
    count: usize,
    clients: usize,
    batch_sizes: &'static [usize],
    rounds: usize,
}

pub async fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let models = folder.path().join("models");
    let mut peers = Child::python("text_peers.py")?;
    for name in ["minilm", "bert"] {
        peers.ask(&format!("save {name} {}", models.join(name).display()))?;
        if backend() == "cuda" {
            std::fs::write(models.join(name).join("model.toml"), "precision = 'f16'")?;
        }
    }
    let bench =
        Bench::with_flags(backend(), &["--models", models.to_str().context("the path is not UTF-8")?])
            .await?;
    let texts = folder.path().join("texts.txt");
    one_sentence(&bench, &mut peers, &models, &texts)?;
    many_clients(&bench, &mut peers, &models, &texts).await
}

fn load(bench: &Bench, model: &str, texts: &Path, flags: &str) -> Result<Value> {
    run_tester(bench, &["embed", model, "--texts", texts.to_str().context("the path is not UTF-8")?], flags)
}

fn run_tester(bench: &Bench, workload: &[&str], flags: &str) -> Result<Value> {
    let mut telegpu = command("telegpu");
    telegpu.args(["--server", &bench.daemon.address, "bench"]).args(workload).arg("--json");
    let output = telegpu.args(flags.split_whitespace()).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn figure(value: &Value) -> Result<f64> {
    value.as_f64().context("the report lacks a figure")
}

fn one_sentence(bench: &Bench, peers: &mut Child, models: &Path, texts: &Path) -> Result<()> {
    let file = texts.display();
    peers.ask(&format!("write_texts {file} 1 {SENTENCE_TOKENS} {SENTENCE_TOKENS}"))?;
    let own = figure(&load(bench, "minilm", texts, "--duration 2s")?["latency_us"]["p50"])?;
    let theirs = peers.ask(&format!("encode {} {file} 1 300", models.join("minilm").display()))? * 1e6;
    let measured = format!("{:.2}× ({own:.0} against {theirs:.0} µs)", theirs / own);
    report(
        "one sentence through `/v1/embeddings`, against sentence-transformers",
        measured,
        "≥ 5×",
        theirs >= 5.0 * own,
    );
    Ok(())
}

async fn many_clients(bench: &Bench, peers: &mut Child, models: &Path, texts: &Path) -> Result<()> {
    let Effort { count, clients, batch_sizes, rounds } = if backend() == "cuda" { ON_GPU } else { ON_CPU };
    let file = texts.display();
    let tokens = peers.ask(&format!("write_texts {file} {count} 8 {LONGEST}"))?;
    let report_of_load =
        load(bench, "bert", texts, &format!("--clients {clients} --warmup 3s --duration 5s"))?;
    let own = figure(&report_of_load["tokens_per_second"])?;
    let batch = figure(&report_of_load["batch_size"]["mean"])?;

    let mut theirs = 0.0_f64;
    for size in batch_sizes {
        let seconds =
            peers.ask(&format!("encode {} {file} {size} {rounds}", models.join("bert").display()))?;
        theirs = theirs.max(tokens / seconds);
    }
    let measured = format!(
        "{:.2}× ({own:.0} against {theirs:.0} tokens a second; batches of {batch:.1} texts)",
        own / theirs
    );
    let what =
        format!("BERT-base for {clients} clients, against sentence-transformers at its best batch size");
    report(&what, measured, "≥ 2×", own >= 2.0 * theirs);

    let (sustained, rested) = resident_rates(bench, rounds).await?;
    let measured = format!(
        "{:.0}% (of {sustained:.0} tokens a second; {:.0}% of the {rested:.0} of single batches)",
        100.0 * own / sustained,
        100.0 * own / rested
    );
    report("the same, against the device's rate on full batches", measured, "≥ 75%", own >= 0.75 * sustained);
    Ok(())
}

/// Gives the tokens a second in the largest batch, with texts of the load's mean length. The first rate is that of a
/// device that is never idle. The second is that of single batches, during which the card stays below its power limit.
async fn resident_rates(bench: &Bench, rounds: usize) -> Result<(f64, f64)> {
    // The bench's own connection has not answered its pings while this thread waited for the peers.
    let connection = Connection::new(&bench.daemon.address)?;
    let info = connection.models().await?.into_iter().find(|model| model.name == "bert");
    let tokens = info.and_then(|info| info.max_batch_tokens).context("the model is not packed")?;
    let shape = [tokens / (LONGEST / 2), LONGEST / 2];
    let ids = HostTensor::new(
        shape,
        Vec::from_iter((0..(shape[0] * shape[1]) as i64).map(|at| 5 + at * 7919 % 30_000)),
    )?;
    let model = connection.model("bert");
    let mut times = Vec::new();
    for _ in 0..10 * rounds {
        times.push(model.infer().input("input_ids", &ids).await?.run.device_time.as_secs_f64());
    }
    let tokens = ids.spec().elements() as f64;

    // With three batches under way, one always waits, so their copies cost the device no time.
    let flags = format!("--batch {} --lengths {} --clients 3 --warmup 1s --duration 3s", shape[0], shape[1]);
    let batches = figure(&run_tester(bench, &["model", "bert"], &flags)?["requests_per_second"])?;
    Ok((tokens * batches, tokens / median(times)))
}

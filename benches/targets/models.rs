//! MiniLM-L6 as a served model, against PyTorch in process, behind grpcio and behind Triton.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_client::models::{Inference, ServedModel};
use telegpu_client::{Connection, HostTensor};
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::inference::{InferenceCall, ModelInferRequest};

use crate::child::Child;
use crate::latency::sample;
use crate::memory::footprint;
use crate::process::channel;
use crate::{Bench, median, report};

const NAMES: [&str; 3] = ["input_ids", "attention_mask", "token_type_ids"];
const POOLED: &str = "precision = 'f16'\n[pooling]\nmethod = 'mean'\nnormalize = true\n";
const BATCHED: &str = "[batching]\n[padding]\nlengths = [16, 32, 64, 128]\n";
const SENTENCE_TOKENS: u64 = 32;
const CLIENT_THREADS: u64 = 4;
const CLIENTS_PER_THREAD: u64 = 8;
const PERIOD: Duration = Duration::from_secs(2);

type Tokens = [HostTensor; 3];

pub async fn run() -> Result<()> {
    let (folder, mut peers) = (tempfile::tempdir()?, Child::python("model_peers.py")?);
    let models = folder.path().join("models");
    export(&models)?;
    let bench =
        Bench::with_flags("cuda", &["--models", models.to_str().context("the path is not UTF-8")?]).await?;
    let server = &bench.gpu.connection();
    agreement(server, &mut peers).await?;
    latency(server, &mut peers).await?;
    mixed_lengths(&bench).await?;
    many_clients(&bench, &mut peers, folder.path()).await
}

/// One export, under a name for each config.
fn export(models: &Path) -> Result<()> {
    let configs = [
        ("f32", String::new()),
        ("f16", "precision = 'f16'".into()),
        ("unbatched", POOLED.into()),
        ("unbatched8", ["instances = 8\n", POOLED].concat()),
        ("minilm", [POOLED, BATCHED].concat()),
    ];
    std::fs::create_dir(models)?;
    // In a process of its own, so that nothing of the exporter stays to slow PyTorch down.
    Child::python("model_peers.py")?.ask(&format!("export {}", models.join("f32.onnx").display()))?;
    for (name, config) in configs {
        std::fs::write(models.join(name).with_extension("toml"), config)?;
        if name != "f32" {
            std::fs::hard_link(models.join("f32.onnx"), models.join(name).with_extension("onnx"))?;
        }
    }
    Ok(())
}

/// Rows of random words, padded to the first one's length.
fn tokens(random: &mut SmallRng, lengths: &[u64]) -> Result<Tokens> {
    let mask = Vec::from_iter(
        lengths.iter().flat_map(|&length| (0..lengths[0]).map(move |at| i64::from(at < length))),
    );
    let ids = Vec::from_iter(mask.iter().map(|seen| seen * random.random_range(1000..30_000)));
    let types = vec![0; mask.len()];
    let [ids, mask, types] =
        [ids, mask, types].map(|values| HostTensor::new([lengths.len() as u64, lengths[0]], values));
    Ok([ids?, mask?, types?])
}

async fn infer(model: &ServedModel, tokens: &Tokens) -> Result<Inference> {
    Ok(NAMES.iter().zip(tokens).fold(model.infer(), |call, (&name, values)| call.input(name, values)).await?)
}

async fn agreement(server: &Connection, peers: &mut Child) -> Result<()> {
    let lengths = [128, 77, 9];
    let tokens = tokens(&mut SmallRng::seed_from_u64(1), &lengths)?;
    let rows = |values: &HostTensor| {
        values
            .to_vec::<i64>()
            .map(|values| Vec::from_iter(values.chunks(lengths[0] as usize).map(<[i64]>::to_vec)))
    };
    let inputs = serde_json::to_string(&tokens.iter().map(rows).collect::<Result<Vec<_>, _>>()?)?;
    for (name, dtype, limit) in [("f32", "float32", 1e-4), ("f16", "float16", 3e-2), ("f16", "float32", 3e-2)]
    {
        let result = infer(&server.model(name), &tokens).await?.get("last_hidden_state")?.to_f64_vec();
        let error =
            peers.ask(&format!("largest_error {dtype} {inputs} {}", serde_json::to_string(&result)?))?;
        report(
            &format!("the error of MiniLM in {name}, against PyTorch in {dtype}"),
            format!("{error:.1e} at most"),
            &format!("≤ {limit:.0e}"),
            error <= limit,
        );
    }
    Ok(())
}

async fn latency(server: &Connection, peers: &mut Child) -> Result<()> {
    let (random, served) = (&mut SmallRng::seed_from_u64(2), server.model("minilm"));
    let one = tokens(random, &[128])?;
    let call = median(sample(2000, async || infer(&served, &one).await.map(drop)).await?);
    let eager = peers.ask("eager 1 128")? * 1e6;
    let measured = format!("{:.2}× ({call:.0} against {eager:.0} µs)", eager / call);
    report("a whole call at 1×128 against eager PyTorch", measured, "≥ 5×", eager >= 5.0 * call);

    for batch in [1, 32] {
        let (tokens, unpooled, mut times) =
            (tokens(random, &vec![128; batch])?, server.model("f16"), Vec::new());
        for _ in 0..200 {
            times.push(infer(&unpooled, &tokens).await?.run.device_time.as_secs_f64());
        }
        let [plain, compiled] =
            ["plain", "compiled"].map(|style| peers.ask(&format!("graphed {style} {batch} 128")));
        let [own, plain, compiled] = [median(times), plain?, compiled?].map(|seconds| seconds * 1e6);
        let measured = format!(
            "{:.2}× ({own:.0} against {plain:.0} µs; {:.2}× the {compiled:.0} of torch.compile)",
            own / plain,
            own / compiled
        );
        report(
            &format!("device time at {batch}×128 against a PyTorch graph"),
            measured,
            "≤ 1×",
            own <= plain,
        );
    }
    Ok(())
}

/// Requests a second from 32 connections that each await their answers, for sentences of these lengths.
fn rate(address: &str, model: &str, lengths: std::ops::RangeInclusive<u64>) -> Result<f64> {
    let client = async |seed| {
        let (mut service, random) =
            (GrpcInferenceServiceClient::new(channel(address, None)), &mut SmallRng::seed_from_u64(seed));
        let requests = (0..64).map(|_| {
            let length = random.random_range(lengths.clone());
            Ok(request(model, tokens(random, &[length])?))
        });
        let (requests, start, mut count) =
            (requests.collect::<Result<Vec<_>>>()?, Instant::now() + PERIOD / 4, 0);
        for request in requests.iter().cycle().take_while(|_| start.elapsed() < PERIOD) {
            service.model_infer(request.clone()).await?;
            count += u32::from(Instant::now() > start);
        }
        anyhow::Ok(f64::from(count) / start.elapsed().as_secs_f64())
    };
    let thread = |number| {
        let clients = (0..CLIENTS_PER_THREAD).map(|own| client(number * CLIENTS_PER_THREAD + own));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        anyhow::Ok(runtime.block_on(futures_util::future::try_join_all(clients))?.iter().sum::<f64>())
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..CLIENT_THREADS).map(|number| scope.spawn(move || thread(number))));
        threads.into_iter().map(|thread| thread.join().expect("a client does not panic")).sum()
    })
}

fn request(model: &str, tokens: Tokens) -> ModelInferRequest {
    let inputs = NAMES.map(str::to_owned).into_iter().zip(tokens).collect();
    InferenceCall { model: model.to_owned(), inputs, ..Default::default() }.into()
}

async fn mixed_lengths(bench: &Bench) -> Result<()> {
    let mut states = Vec::new();
    for _ in 0..3 {
        let rate = rate(&bench.daemon.address, "minilm", 8..=128)?;
        states.push((
            rate,
            crate::memory::device(bench).await?.cache.unwrap_or_default(),
            footprint(bench).await?,
        ));
    }
    let ((_, warm, before), (rate, end, after)) = (states[0], states[2]);
    let (hits, misses) = (end.hits - warm.hits, end.misses - warm.misses);
    let (share, host, device) =
        (100.0 * hits as f64 / (hits + misses) as f64, after.0 - before.0, after.1 - before.1);
    let measured = format!(
        "{share:.2}% of {} runs, at {rate:.0} requests a second; host {host:+.1} MiB, device {device:+.1} MiB",
        hits + misses
    );
    report(
        "cache hits with 8 to 128 tokens",
        measured,
        "≥ 99%; under 8 MiB each",
        share >= 99.0 && host < 8.0 && device < 8.0,
    );
    Ok(())
}

async fn many_clients(bench: &Bench, peers: &mut Child, folder: &Path) -> Result<()> {
    let sentences = |address: &str, model| rate(address, model, SENTENCE_TOKENS..=SENTENCE_TOKENS);
    let (batched, unbatched) =
        (sentences(&bench.daemon.address, "minilm")?, sentences(&bench.daemon.address, "unbatched")?);
    let against = |what: &str, other: f64, target: f64| {
        let measured = format!("{:.1}× ({batched:.0} against {other:.0} a second)", batched / other);
        report(
            &format!("32 clients against {what}"),
            measured,
            &format!("≥ {target}×"),
            batched >= target * other,
        );
    };
    against("a server that does not batch", unbatched, 4.0);
    let overlapping = sentences(&bench.daemon.address, "unbatched8")?;
    println!("     32 clients, with 8 instances in place of batching: {overlapping:.0} a second");

    let sentence = tokens(&mut SmallRng::seed_from_u64(3), &[SENTENCE_TOKENS])?;
    let own = infer(&bench.gpu.connection().model("minilm"), &sentence).await?.get("embedding")?.clone();
    let triton = format!("triton_server {}", folder.display());
    for (what, start, target) in
        [("a Python grpcio and PyTorch server", "grpc_server", 5.0), ("Triton with batching", &triton, 1.0)]
    {
        let port = peers.ask(start)?;
        if port == 0.0 {
            println!("not measured against {what}, which is not installed");
            continue;
        }
        let address = format!("127.0.0.1:{port}");
        check_peer(&address, request("minilm", sentence.clone()), &own).await.context(what)?;
        // The first round captures its graphs.
        against(what, sentences(&address, "minilm")?.max(sentences(&address, "minilm")?), target);
    }
    Ok(())
}

/// Waits for it to serve, and makes sure that it does the same work.
async fn check_peer(address: &str, request: ModelInferRequest, expected: &HostTensor) -> Result<()> {
    let start = Instant::now();
    let reply = loop {
        match GrpcInferenceServiceClient::new(channel(address, None)).model_infer(request.clone()).await {
            Err(status) if status.code() == tonic::Code::Unavailable && start.elapsed().as_secs() < 40 => {
                tokio::time::sleep(Duration::from_millis(200)).await
            }
            reply => break reply?.into_inner(),
        }
    };
    let theirs = HostTensor::from_bytes(expected.spec().clone(), reply.raw_output_contents.concat())?;
    ensure!(
        theirs.iter_f64().zip(expected.iter_f64()).all(|(theirs, own)| (theirs - own).abs() < 2e-3),
        "its embedding differs"
    );
    Ok(())
}

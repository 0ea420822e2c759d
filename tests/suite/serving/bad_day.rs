//! Served models while the server starts, stands still or is not read.

use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use rustix::process::Signal;
use telegpu_client::{Call, DType, Options, Reason};
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::inference::{InferenceCall, ModelInferRequest};

use super::onnx::{embedder, linear};
use super::{BATCHED, Jam, Shop, Text, write};
use crate::support::desk::{Desk, Ran};
use crate::support::process::{command, signal};
use crate::support::{Backend, assert_refused, counting, eventually, filled, http_get, reserved_address};

#[tokio::test]
async fn signals_and_probes_are_answered_while_models_load() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), &[("m/1/model.onnx", &embedder(1.0))]);
    // Reading from a pipe that nobody writes takes for ever.
    let config = folder.path().join("m/model.toml");
    rustix::fs::mkfifoat(rustix::fs::CWD, &config, 0o600.into()).unwrap();
    let (_reserved, http) = reserved_address();
    let mut telegpud = command("telegpud");
    telegpud
        .args(["--backend", "cpu", "--listen", "127.0.0.1:0", "--http", &http, "--models"])
        .arg(folder.path());
    let mut server = telegpud.stderr(Stdio::null()).spawn().unwrap();
    let _being_read = std::fs::File::options().write(true).open(&config).unwrap();
    signal(server.id(), Signal::HUP);
    assert!(
        http_get(&http, "/healthz").contains("200 OK") && http_get(&http, "/readyz").contains("is starting")
    );
    assert!(http_get(&http, "/metrics").contains("\ntelegpu_errors_total{reason=\"OUT_OF_MEMORY\"} 0\n"));
    signal(server.id(), Signal::TERM);
    assert_eq!(server.wait().unwrap().code(), Some(0));
}

#[tokio::test]
async fn missed_deadlines_are_counted_and_a_frozen_worker_fails_its_requests() {
    let (mut shop, model) = Shop::of(Backend::Cpu, "--http 127.0.0.1:0", &embedder(1.0), BATCHED);
    let http = shop.server.daemon.announcement("monitoring on ");
    let text = Text::new(1, 1, 3);
    let mut jam = Jam::start(&shop.connection).await;
    let waiting = [jam.send(text.request(&model)).await, jam.send(text.request(&model)).await];
    let late = join_all((0..5).map(|_| text.request(&model).timeout(Duration::from_millis(500)))).await;
    assert!(late.iter().all(Result::is_err));
    for reply in waiting {
        let error = assert_refused(reply.await.unwrap(), Reason::DeviceUnavailable, "does not respond");
        assert!(error.is_retryable());
    }
    assert!(
        http_get(&http, "/metrics").contains("telegpu_model_failures_total{model=\"m\",version=\"1\"} 7")
    );
    drop(jam);
    eventually("it serves again", async || text.request(&model).await.is_ok()).await;
    text.embed(&model, 1.0).await;
}

#[tokio::test]
async fn streams_that_are_never_read_end_and_free_their_users_queue() {
    let (shop, model) = Shop::of(Backend::Cpu, "--transfer-timeout 2s", &linear(64), "");
    let x = filled(DType::F32, &[4096, 64], 1.0);
    let call = InferenceCall {
        model: "m".to_owned(),
        inputs: vec![("x".to_owned(), x.clone())],
        ..Default::default()
    };
    let mut unread = Vec::new();
    for _ in 0..2 {
        let requests = stream::iter(vec![ModelInferRequest::from(call.clone()); 40]).chain(stream::pending());
        let mut service = GrpcInferenceServiceClient::new(shop.server.channel());
        unread.push(service.model_stream_infer(requests).await.unwrap().into_inner());
    }
    let queued = async || {
        shop.connection.usage().await.unwrap().users.iter().map(|user| user.queued_commands).sum::<u64>()
    };
    eventually("replies pile up", async || queued().await > 1).await;
    eventually("they are dropped", async || queued().await == 0).await;
    model.infer().input("x", &x).await.unwrap();
    for replies in unread {
        let failure = replies.filter_map(async |reply| reply.err()).boxed().next().await.unwrap();
        assert!(failure.message().contains("--transfer-timeout"), "{failure}");
    }
}

#[tokio::test]
async fn more_calls_than_a_connection_has_streams_wait_and_leave_its_lease_alone() {
    let (shop, _) = Shop::of(Backend::Cpu, "", &embedder(1.0), BATCHED);
    let gpu = Options::default().same_host(false).connect(shop.server.address()).await.unwrap();
    let kept = gpu.upload(&counting(4, 0)).unwrap();
    kept.ready().await.unwrap();
    let model = gpu.connection().model("m");
    let texts = Vec::from_iter((0..772).map(|seed| Text::new(seed, 1, 3)));
    let mut jam = Jam::start(&shop.connection).await;
    let replies = tokio::spawn(join_all(texts.iter().map(|text| text.request(&model).into_future())));
    jam.wait_for(240).await;
    // This renews the lease, which needs a stream of the same connection.
    gpu.reopen().await.unwrap();
    drop(jam);
    for (text, reply) in texts.iter().zip(replies.await.unwrap()) {
        text.check(1.0, &reply.unwrap());
    }
    assert_eq!(kept.download().await.unwrap(), counting(4, 0));
}

#[tokio::test]
async fn the_load_tester_measures_a_recovery_and_mixes_in_a_model() {
    let (shop, _) = Shop::of(Backend::Cpu, "", &embedder(1.0), BATCHED);
    let desk = Desk::new(shop.server.address());
    let mut bench =
        desk.command("bench model m --rate 50 --warmup 0s --requests 300 --max-errors 90% --json");
    let before = shop.server.cache().await.replays;
    let running = bench.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    shop.server.wait_until("the load runs", |device| device.cache.unwrap().replays > before + 100).await;
    signal(shop.server.device().await.worker_pid, Signal::KILL);
    let ran = Ran::from(running.wait_with_output().unwrap()).expect(0, "");
    let report: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    assert!(report["requests"] == 300 && report["longest_outage_s"].as_f64().unwrap() > 0.05, "{report}");

    desk.write(
        "mix.jsonl",
        "{}\n{\"workload\": \"model\", \"model\": \"m\", \"name\": \"short\", \"lengths\": 3}",
    );
    let text = desk.run("bench ping --replay mix.jsonl --requests 10 --warmup 0s").expect(0, "").stdout;
    assert!(text.lines().any(|line| line.starts_with("model short  5 ")), "{text}");
}

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::join_all;
use rustix::process::Signal;
use telegpu_client::models::ModelState;
use telegpu_client::{Connection, DType, Reason};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use super::onnx::{Onnx, embedder, linear};
use super::{BATCHED, Jam, Shop, Text};
use crate::support::process::signal;
use crate::support::{Backend, Server, assert_refused, eventually, filled, http_get, on_both_backends};

on_both_backends!(
    a_folder_is_served_without_config_and_broken_models_are_left_out,
    a_broken_new_version_leaves_the_old_one_serving,
    no_request_fails_while_versions_change,
    unloading_answers_what_was_taken_and_frees_all_memory,
    models_come_back_after_a_worker_is_replaced,
    a_model_that_does_not_fit_leaves_nothing_behind,
);

async fn a_folder_is_served_without_config_and_broken_models_are_left_out(backend: Backend) {
    let convolution =
        Onnx::default().input("x", DType::F32, "1").node("y DFT x x").node("z Det y").output("z").file();
    let whole = embedder(1.0);
    let shop = Shop::start(
        backend,
        "",
        &[
            ("plain.v2.onnx", &whole),
            ("bare/model.onnx", &embedder(3.0)),
            ("versions/9/model.onnx", &embedder(9.0)),
            ("versions/10/model.onnx", &embedder(10.0)),
            ("versions/11/model.onnx", &whole[..whole.len() / 2]),
            ("vision.onnx", &convolution),
            ("twice.onnx", &whole),
            ("twice/1/model.onnx", &whole),
            (".cache/1/model.onnx", &whole),
            ("notes/README.md", b"hello"),
        ],
    );
    let text = Text::new(0, 2, 3);
    for (name, scale) in [("plain.v2", 1.0), ("bare", 3.0), ("versions", 10.0)] {
        text.embed(&shop.connection.model(name), scale).await;
    }
    let models = shop.connection.models().await.unwrap();
    assert_eq!(
        Vec::from_iter(models.iter().map(|model| (model.name.as_str(), model.state(), model.version))),
        [
            ("bare", ModelState::Ready, Some(1)),
            ("plain.v2", ModelState::Ready, Some(1)),
            ("twice", ModelState::Failed, None),
            ("versions", ModelState::Ready, Some(10)),
            ("vision", ModelState::Failed, None),
        ]
    );
    assert!(models[3].problem.contains(r#"version 11 of "versions": this is not a whole ONNX model"#));
    for (name, words) in
        [("vision", r#""DFT", "Det""#), ("twice", "remove one"), ("nope", r#"has "bare", "plain.v2""#)]
    {
        assert_refused(text.request(&shop.connection.model(name)).await, Reason::ModelNotFound, words);
    }
    assert_refused(
        text.request(&shop.connection.model("versions").version(9)).await,
        Reason::ModelNotFound,
        "but 10 is",
    );
    for name in ["notes", "bare/../bare", "versions/9", ""] {
        assert_refused(shop.connection.load_model(name, None).await, Reason::ModelNotFound, "has no model");
    }
}

async fn a_broken_new_version_leaves_the_old_one_serving(backend: Backend) {
    let ((shop, model), text) = (Shop::of(backend, "", &embedder(1.0), ""), Text::new(0, 1, 3));
    shop.write(&[("m/2/model.onnx", b"version https://git-lfs.github.com/spec/v1")]);
    assert_refused(shop.connection.load_model("m", None).await, Reason::InvalidRequest, "git lfs pull");
    assert_eq!(text.embed(&model, 1.0).await.version, "1");
    let info = shop.info("m").await;
    assert!(info.state() == ModelState::Ready && info.problem.contains("version 2"), "{info:?}");

    shop.write(&[("m/2/model.onnx", &embedder(2.0))]);
    assert_eq!(shop.connection.load_model("m", None).await.unwrap().problem, "");
    assert_eq!(text.embed(&model, 2.0).await.version, "2");
    assert_refused(shop.connection.load_model("m", Some(3)).await, Reason::ModelNotFound, "it has 1, 2");
    shop.connection.load_model("m", Some(1)).await.unwrap();
    text.embed(&model.version(1), 1.0).await;
}

async fn no_request_fails_while_versions_change(backend: Backend) {
    let ((shop, model), is_done) = (Shop::of(backend, "", &embedder(1.0), BATCHED), AtomicBool::new(false));
    let tensors = shop.server.device().await.tensors;
    shop.write(&[("m/2/model.onnx", &embedder(2.0))]);
    let client = async |seed| {
        let text = Text::new(seed, 1, 2 + seed);
        while !is_done.load(Relaxed) {
            let reply = text.request(&model).await.unwrap();
            text.check(reply.version.parse().unwrap(), &reply);
        }
    };
    let admin = async {
        for version in [2, 1, 2, 2, 1] {
            shop.connection.load_model("m", Some(version)).await.unwrap();
        }
        is_done.store(true, Relaxed);
    };
    tokio::join!(join_all((0..6).map(client)), admin);
    shop.server
        .wait_until("one version is left", |device| (device.tensors, device.graphs) == (tensors, 1))
        .await;
}

async fn unloading_answers_what_was_taken_and_frees_all_memory(backend: Backend) {
    let ((shop, model), text) = (Shop::of(backend, "", &embedder(1.0), BATCHED), Text::new(0, 1, 3));
    Text::new(0, 30, 30).embed(&model, 1.0).await;
    let mut jam = Jam::start(&shop.connection).await;
    let replies = [jam.send(text.request(&model)).await, jam.send(text.request(&model)).await];
    shop.connection.unload_model("m").await.unwrap();
    assert_refused(text.request(&model).await, Reason::ModelNotFound, "is not served");
    drop(jam);
    join_all(replies).await.into_iter().for_each(|reply| text.check(1.0, &reply.unwrap().unwrap()));
    assert_eq!(shop.info("m").await.state(), ModelState::Unloaded);
    shop.server.wait_until("nothing is left", |device| device.memory.unwrap().used_bytes == 0).await;
    assert_refused(shop.connection.unload_model("nope").await, Reason::ModelNotFound, "nope");

    shop.write(&[("later.onnx", &embedder(5.0))]);
    shop.connection.load_model("later", None).await.unwrap();
    text.embed(&shop.connection.model("later"), 5.0).await;
}

async fn models_come_back_after_a_worker_is_replaced(backend: Backend) {
    let (mut shop, model) = Shop::of(backend, "--http 127.0.0.1:0", &embedder(1.0), BATCHED);
    let (http, text) = (shop.server.daemon.announcement("monitoring on "), Text::new(0, 1, 3));
    assert!(http_get(&http, "/readyz").contains("200 OK") && text.embed(&model, 1.0).await.is_cache_hit);
    // What was loaded comes back, whatever has become of the file.
    shop.write(&[("m/1/model.onnx", b"half written")]);
    let mut jam = Jam::start(&shop.connection).await;
    let [running, waiting] = [jam.send(text.request(&model)).await, jam.send(text.request(&model)).await];
    signal(jam.worker, Signal::KILL);
    assert_refused(running.await.unwrap(), Reason::WorkerLost, "the worker");
    assert_refused(waiting.await.unwrap(), Reason::DeviceUnavailable, "try again");

    let mut health = HealthClient::new(shop.server.channel());
    let request = HealthCheckRequest { service: "inference.GRPCInferenceService".to_owned() };
    eventually("the server is ready", async || http_get(&http, "/readyz").contains("200 OK")).await;
    assert!(text.embed(&model, 1.0).await.is_cache_hit, "it was ready before it was warm");
    eventually("health says so", async || {
        health.check(request.clone()).await.unwrap().get_ref().status() == ServingStatus::Serving
    })
    .await;
    assert_eq!(shop.server.device().await.restarts, 1);
    let metrics = http_get(&http, "/metrics");
    for line in [
        "ready{model=\"m\"} 1",
        "requests_total{model=\"m\",version=\"1\"} 2",
        "failures_total{model=\"m\",version=\"1\"} 2",
        "request_seconds_count{model=\"m\",version=\"1\"} 2",
    ] {
        assert!(metrics.contains(&format!("telegpu_model_{line}\n")), "{line}: {metrics}");
    }
}

async fn a_model_that_does_not_fit_leaves_nothing_behind(backend: Backend) {
    let shop = Shop::start(backend, "--device-memory 48MiB", &[]);
    shop.write(&[("large.onnx", &linear(3600))]);
    assert_refused(shop.connection.load_model("large", None).await, Reason::OutOfMemory, "3600×3600");
    shop.server.assert_unharmed().await;
}

#[tokio::test]
async fn replicas_share_the_load_and_outlive_one_another() {
    let (shop, model) =
        Shop::of(Backend::Cpu, "--devices 0-2", &linear(8), "devices = [0, 2]\ninstances = 1");
    assert_eq!(shop.info("m").await.devices, ["cpu:0", "cpu:2"]);
    let request = model.infer().input("x", &filled(DType::F32, &[1, 8], 2.0));
    let mut jam = Jam::start(&shop.connection).await;
    let stuck = jam.send(request.clone()).await;
    assert_eq!(request.clone().await.unwrap().run.device, "cpu:2");
    signal(jam.worker, Signal::KILL);
    assert_refused(stuck.await.unwrap(), Reason::WorkerLost, "cpu:0");
    assert_eq!(request.await.unwrap().get("y").unwrap().to_f64_vec(), [16.0; 8]);
    eventually("both are back", async || shop.info("m").await.devices.len() == 2).await;

    shop.write(&[("m/model.toml", b"devices = 'all'")]);
    assert_eq!(shop.connection.load_model("m", None).await.unwrap().devices.len(), 3);
}

#[tokio::test]
async fn a_server_without_models_says_so() {
    let server = Server::start(Backend::Cpu, "");
    let connection = Connection::new(server.address()).unwrap();
    assert_eq!(connection.models().await.unwrap(), []);
    assert_refused(connection.model("m").infer().await, Reason::ModelNotFound, "without --models");
    assert_refused(connection.load_model("m", None).await, Reason::ModelNotFound, "--models DIR");
    server.assert_unharmed().await;
}

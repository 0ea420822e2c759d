//! Several versions at once, and what a broken model does to a rollout.

use telegpu_client::Reason;
use tempfile::TempDir;

use super::onnx::embedder;
use super::{Shop, Text, write};
use crate::support::desk::Ran;
use crate::support::process::command;
use crate::support::{Backend, assert_refused, eventually, http_get, on_both_backends};

on_both_backends!(the_versions_of_a_policy_are_served_side_by_side);

/// Each version scales its table by its own number.
fn three_versions(backend: Backend, config: &str) -> Shop {
    let [one, two, three] = [1.0, 2.0, 3.0].map(embedder);
    let files = [
        ("m/1/model.onnx", &one[..]),
        ("m/2/model.onnx", &two),
        ("m/3/model.onnx", &three),
        ("m/model.toml", config.as_bytes()),
    ];
    Shop::start(backend, "--http 127.0.0.1:0", &files)
}

async fn assert_serves(shop: &Shop, versions: &[u64]) {
    assert_eq!(shop.info("m").await.versions, versions);
    let text = Text::new(0, 1, 3);
    for version in 1..=3 {
        let model = shop.connection.model("m").version(version);
        if versions.contains(&version) {
            text.embed(&model, version as f64).await;
        } else {
            assert_refused(text.request(&model).await, Reason::ModelNotFound, "is not served");
        }
    }
    text.embed(&shop.connection.model("m"), versions[versions.len() - 1] as f64).await;
}

async fn the_versions_of_a_policy_are_served_side_by_side(backend: Backend) {
    let shop = three_versions(backend, "versions = 2");
    assert_serves(&shop, &[2]).await;
    for (policy, versions) in
        [("'all'", &[1, 2, 3][..]), ("[3, 1]", &[1, 3]), ("'latest'", &[3]), ("'latest 2'", &[2, 3])]
    {
        shop.write(&[("m/model.toml", format!("versions = {policy}").as_bytes())]);
        shop.connection.load_model("m", None).await.unwrap();
        assert_serves(&shop, versions).await;
    }
    shop.connection.load_model("m", Some(2)).await.unwrap();
    assert_serves(&shop, &[2, 3]).await;
    shop.connection.load_model("m", Some(1)).await.unwrap();
    assert_serves(&shop, &[1]).await;
}

#[tokio::test]
async fn a_load_that_fails_in_part_changes_nothing() {
    let shop = three_versions(Backend::Cpu, "");
    shop.write(&[("m/1/model.onnx", b"half"), ("m/2/model.toml", b"versions = 2")]);
    for (policy, reason, words) in [
        ("[1, 3]", Reason::InvalidGraph, "version 1 of"),
        ("[3, 4]", Reason::ModelNotFound, "no version 4"),
        ("[2]", Reason::InvalidRequest, "beside the versions"),
        ("[]", Reason::InvalidRequest, "line 1: write the versions as"),
        ("'latest 0'", Reason::InvalidRequest, "write the versions as"),
    ] {
        shop.write(&[("m/model.toml", format!("versions = {policy}").as_bytes())]);
        assert_refused(shop.connection.load_model("m", None).await, reason, words);
        assert_serves(&shop, &[3]).await;
    }
}

#[tokio::test]
async fn a_versions_counters_outlive_a_load() {
    let mut shop = three_versions(Backend::Cpu, "versions = [1, 2]");
    let http = shop.server.daemon.announcement("monitoring on ");
    for _ in 0..2 {
        shop.connection.load_model("m", None).await.unwrap();
        assert_serves(&shop, &[1, 2]).await;
    }
    let metrics = http_get(&http, "/metrics");
    for (version, count) in [(1, 2), (2, 4)] {
        for name in ["requests_total", "request_seconds_count"] {
            let line = format!("telegpu_model_{name}{{model=\"m\",version=\"{version}\"}} {count}\n");
            assert!(metrics.contains(&line), "{line}: {metrics}");
        }
    }
}

#[tokio::test]
async fn a_server_that_starts_with_a_failed_model_is_unready_until_that_is_loaded_or_unloaded() {
    let good = embedder(1.0);
    let files = [("m/1/model.onnx", &good[..]), ("m/2/model.onnx", b"half"), ("other.onnx", b"half")];
    let start = |flags: &str| {
        let mut shop = Shop::start(Backend::Cpu, &format!("--http 127.0.0.1:0 {flags}"), &files);
        let http = shop.server.daemon.announcement("monitoring on ");
        (shop, move || http_get(&http, "/readyz"))
    };
    let (_lenient, readiness) = start("--allow-failed-models");
    assert!(readiness().contains("200 OK"));

    let (shop, readiness) = start("");
    Text::new(0, 1, 3).embed(&shop.connection.model("m"), 1.0).await;
    shop.connection.unload_model("other").await.unwrap();
    shop.connection.load_model("m", None).await.unwrap_err();
    assert!(readiness().contains("a model failed to load"), "{}", readiness());
    shop.connection.load_model("m", Some(1)).await.unwrap();
    eventually("it is ready", async || readiness().contains("200 OK")).await;
    // A server that was good stays so, whatever an admin tries.
    shop.connection.load_model("other", None).await.unwrap_err();
    assert!(readiness().contains("200 OK"));
}

#[test]
fn check_fails_on_the_models_that_a_start_would_want() {
    let folder = TempDir::new().unwrap();
    let check = |models: &str, flags: &[&str]| {
        let mut check = command("telegpud");
        check.arg("check").arg("--models").arg(folder.path().join(models)).args(flags);
        Ran::from(check.output().unwrap())
    };
    write(folder.path(), &[("m/1/model.onnx", &embedder(1.0)), ("m/2/model.onnx", b"half")]);
    check("", &[]).expect(1, "cannot load version 2 of \"m\"");
    for models in ["", "unmounted"] {
        check(models, &["--allow-failed-models"]).expect(0, "");
    }
    write(folder.path(), &[("m/model.toml", b"versions = 1")]);
    write(folder.path(), &[("m/config.pbtxt", b"optimization {} instance_group { gpus: 5 }")]);
    check("", &[]).expect(0, "these are ignored: optimization");
    check("", &["--devices", "0-1"]).expect(1, "it wants device 5");
    write(folder.path(), &[("m/model.toml", b""), ("m/3/README.md", b"")]);
    check("", &[]).expect(1, "version 3 of \"m\": its folder has no model.onnx");
    std::os::unix::fs::symlink("unmounted", folder.path().join("m/4")).unwrap();
    check("", &[]).expect(1, "version 4 of");
}

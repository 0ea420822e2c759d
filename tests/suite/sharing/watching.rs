//! Metrics, the log, and `telegpu top`.

use serde_json::Value as Json;
use telegpu_client::Reason;
use telegpu_reference::RawDefinition;

use super::checked_gemm;
use crate::support::desk::{Desk, Ran};
use crate::support::lab::{Lab, administer};
use crate::support::process::channel;
use crate::support::raw::{RawLease, call_by_path};
use crate::support::{assert_refused, counting, eventually, http_get, raw};

#[tokio::test]
async fn metrics_follow_each_user_and_no_caller_can_add_a_label() {
    let mut lab = Lab::start("cpu", "--http 127.0.0.1:0 --user-metrics", &["alice --memory 1MiB", "bob"]);
    let (monitor, gpu) = (lab.daemon.announcement("monitoring on "), lab.client("alice").await);
    for seed in 0..3 {
        checked_gemm(&gpu, seed).await.unwrap();
    }
    let kept = gpu.upload(&counting(1000, 0)).unwrap();
    kept.download().await.unwrap();
    gpu.upload(&counting(1 << 19, 0)).unwrap().ready().await.unwrap_err();
    for channel in [lab.channel("bob"), channel(&lab.daemon.address, None)] {
        call_by_path(&channel, "/telegpu.v1.GemmService/MadeUp").await.unwrap_err();
    }

    let page = http_get(&monitor, "/metrics");
    let value = |series: &str| -> f64 {
        page.lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' '))
            .expect(series)
            .parse()
            .unwrap()
    };
    for (series, expected) in [
        (r#"telegpu_user_memory_bytes{user="alice"}"#, 4000.0),
        (r#"telegpu_user_memory_quota_bytes{user="alice"}"#, 1048576.0),
        (r#"telegpu_user_device_seconds_total{user="bob"}"#, 0.0),
        (r#"telegpu_calls_total{method="other",code="Unauthenticated"}"#, 1.0),
        (r#"telegpu_cache_hits_total{device="cpu:0"}"#, 2.0),
        (r#"telegpu_worker_restarts_total{device="cpu:0"}"#, 0.0),
        ("telegpu_device_seconds_count", 3.0),
    ] {
        assert_eq!(value(series), expected, "{series}");
    }
    let counted = [
        r#"telegpu_user_device_seconds_total{user="alice"}"#,
        r#"telegpu_errors_total{reason="QUOTA_EXCEEDED"}"#,
        "telegpu_queue_seconds_sum",
        "telegpu_transfer_seconds_sum",
    ];
    assert!(counted.iter().all(|series| value(series) > 0.0) && !page.contains("MadeUp"));
    assert!(
        value("telegpu_received_bytes_total") > 2e6
            && (4000.0..8000.0).contains(&value("telegpu_sent_bytes_total"))
    );

    administer(&lab.folder, "user remove bob --users users.toml");
    eventually("his series are gone", async || !http_get(&monitor, "/metrics").contains("bob")).await;
}

#[tokio::test]
async fn an_error_carries_the_id_of_its_line_in_the_log() {
    let lab = Lab::start("cpu", "--log-format json", &["alice"]);
    let lease = RawLease::open_on(lab.channel("alice")).await;
    let graph = crate::support::adder().output("\n\x1b[2J");
    let of_call = assert_refused(lease.read(7).await, Reason::HandleNotFound, "handle 7");
    let of_command = assert_refused(
        lease.attach().await.call(raw::create_graph(1, &graph)).await,
        Reason::InvalidGraph,
        "",
    );
    for (error, method) in [(of_call, "ReadTensor"), (of_command, "Execute")] {
        let id = error.request_id().unwrap();
        assert!(error.to_string().ends_with(&format!("(request {id})")));
        eventually("the line is written", async || lab.log().contains(id)).await;
        let lines = Vec::from_iter(lab.log().lines().map(|line| serde_json::from_str::<Json>(line).unwrap()));
        let line = lines.iter().find(|line| line["request_id"] == id).unwrap();
        assert_eq!(
            ["user", "method", "reason", "message"].map(|key| &line[key]),
            ["alice", method, error.reason().name(), error.message()]
        );
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn top_prints_once_off_a_terminal_and_an_admin_ends_a_lease_that_it_shows() {
    let lab = Lab::start("cpu", "", &["alice --memory 1GiB --weight 2", "root --admin"]);
    let (desk, kept) =
        (Desk::new(&lab.daemon.address), lab.client("alice").await.upload(&counting(1 << 18, 0)).unwrap());
    kept.ready().await.unwrap();
    let run = |arguments| {
        Ran::from(desk.command(arguments).env("TELEGPU_TOKEN", &lab.tokens["root"]).output().unwrap())
    };
    let view = run("top").expect(0, "").stdout;
    let rows = Vec::from_iter(view.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")));
    assert!(
        rows.iter().any(|row| row.starts_with("cpu:0") && row.contains("healthy 1.0 MiB of"))
            && !view.contains('\x1b'),
        "{view}"
    );
    assert!(rows.contains(&"alice 2 0% 0.0 s 1.0 MiB of 1.0 GiB 0 B 1 0".to_owned()), "{view}");
    assert!(rows.last().unwrap().starts_with("1 alice cpu:0 1.0 MiB 0"), "{view}");
    run("lease end 2").expect(1, "no lease 2");
    run("lease end 1").expect(0, "ended lease 1");
    assert_refused(kept.download().await, Reason::LeaseExpired, "ended by root");
}

//! Servers that stall, shed or die, a tester that cannot run, and Ctrl-C.

use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde_json::Value;

use super::{column, cpu_desk, due, json, number, over_tcp};
use crate::support::Server;
use crate::support::desk::{Desk, Ran};
use crate::support::process::signal;

/// More than the set-up sends.
const LAUNCHES_UNDER_LOAD: u64 = 60;

/// Returns once the measurement is under way.
async fn start_load(server: &Server, desk: &Desk, flags: &str) -> Child {
    let small = "launch --dim m=4 --dim n=4 --dim k=4 --warmup 0s --json";
    let mut command = desk.command(&format!("bench {small} {flags}"));
    let running = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    server.wait_until("the load runs", |device| device.cache.unwrap().replays > LAUNCHES_UNDER_LOAD).await;
    running
}

#[track_caller]
fn finish(running: Child, code: i32, words: &str) -> Value {
    json(Ran::from(running.wait_with_output().unwrap()).expect(code, words))
}

async fn pause(process_id: u32, time: Duration) {
    signal(process_id, Signal::STOP);
    tokio::time::sleep(time).await;
    signal(process_id, Signal::CONT);
}

#[tokio::test]
async fn a_stalled_server_shows_in_the_percentiles() {
    let (server, desk) = cpu_desk("");
    // At this depth only one request is in flight during the stall. The others suffer by being due.
    let running = start_load(&server, &desk, "--rate 100 --depth 1 --duration 6s").await;
    pause(server.daemon.child.id(), Duration::from_millis(2100)).await;
    let report = finish(running, 0, "the server fell behind");
    assert_eq!((due(&report), number(&report, "errors")), (600.0, 0.0));
    for (percentile, least_us) in [("p90", 1.4e6), ("p99", 1.9e6), ("max", 2e6)] {
        assert!(number(&report["latency_us"], percentile) > least_us, "{}", report["latency_us"]);
    }
    assert!(column(&report["seconds"], "requests").contains(&0.0), "{}", report["seconds"]);
}

#[tokio::test]
async fn a_stall_that_outlasts_the_run_shows_too() {
    let (server, desk) = cpu_desk("");
    let running = start_load(&server, &desk, "--rate 100 --depth 5 --duration 4s --drain 100ms").await;
    signal(server.daemon.child.id(), Signal::STOP);
    let ran = Ran::from(running.wait_with_output().unwrap());
    signal(server.daemon.child.id(), Signal::CONT);
    let report = json(ran.expect(1, "requests were due and never sent"));
    assert_eq!((due(&report), number(&report, "errors_by_reason/UNANSWERED/count")), (400.0, 5.0));
    assert!(number(&report, "latency_us/p90") > 1e6, "{}", report["latency_us"]);
    let parts: f64 = report["split_us"].as_object().unwrap().values().filter_map(Value::as_f64).sum();
    assert!((parts / number(&report, "latency_us/mean") - 1.0).abs() < 0.01, "{report}");
}

#[tokio::test]
async fn a_stall_fails_the_gate_of_a_closed_loop_too() {
    let (server, desk) = cpu_desk("");
    let running = start_load(&server, &desk, "--duration 4s --max-p99 1s").await;
    pause(server.daemon.child.id(), Duration::from_secs(2)).await;
    assert!(number(&finish(running, 1, "above --max-p99"), "p99_with_stalls_us") > 1.9e6);
}

#[tokio::test]
async fn a_tester_that_cannot_run_says_that_it_was_the_bottleneck() {
    let (server, desk) = cpu_desk("");
    let running = start_load(&server, &desk, "--rate 100 --duration 4s").await;
    pause(running.id(), Duration::from_millis(1500)).await;
    let report = finish(running, 0, "the tester was the bottleneck: a thread could not run");
    assert_eq!(report["tester"]["bottleneck"], true);
    assert!(number(&report, "tester/delay_us") > 100_000.0, "{}", report["tester"]);
}

#[tokio::test]
async fn a_rate_beyond_the_server_takes_no_memory_and_is_all_accounted_for() {
    let (server, desk) = cpu_desk("");
    let mut running = start_load(&server, &desk, "--rate 1e9 --duration 2s").await;
    let status = format!("/proc/{}/status", running.id());
    let mut peak_kib = 0;
    while running.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(&status).unwrap();
        let peak = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
        peak_kib = peak.map_or(peak_kib, |peak| peak.parse().unwrap());
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    assert!((1..100 << 10).contains(&peak_kib), "{peak_kib} KiB");
    assert!((due(&finish(running, 1, "never sent, above --max-shed 1%")) - 2e9).abs() <= 2.0);
}

#[tokio::test]
async fn an_interrupt_still_reports_and_frees_the_device() {
    let (server, desk) = cpu_desk("");
    let running = start_load(&server, &desk, "--duration 1h --sweep clients=1,2 -o out.html").await;
    signal(running.id(), Signal::INT);
    let report = finish(running, 130, "stopped early");
    assert_eq!((&report["interrupted"], column(&report["runs"], "errors")), (&true.into(), vec![0.0]));
    assert!(number(&report, "requests") > 0.0 && number(&report, "elapsed_s") < 3600.0);
    assert!(std::fs::read_to_string(desk.path("out.html")).unwrap().ends_with("</html>\n"));
    assert_eq!((desk.files(), server.device().await.leases), (1, 0));
}

#[tokio::test]
async fn a_lost_lease_ends_the_run_with_a_report() {
    let (server, desk) = cpu_desk("");
    let running = start_load(&server, &desk, "--duration 1h").await;
    let connection = telegpu_client::Connection::new(server.address()).unwrap();
    connection.end_lease(connection.usage().await.unwrap().leases[0].number).await.unwrap();
    let report = finish(running, 1, "a lease was lost");
    assert!(
        number(&report, "succeeded") > 0.0 && number(&report, "errors_by_reason/LEASE_EXPIRED/count") > 0.0
    );
}

#[tokio::test]
async fn errors_are_counted_by_reason_and_shed_load_apart() {
    let uploads = "upload --size 5MiB --depth 4 --duration 500ms --no-check";
    let (_server, desk) = cpu_desk("--device-memory 8MiB");
    let report = json(
        over_tcp(&desk, &format!("bench {uploads} --json"))
            .expect(1, "(OUT_OF_MEMORY), above --max-errors 0"),
    );
    assert_eq!(
        (&report["errors_by_reason"]["OUT_OF_MEMORY"]["count"], &report["shed"]),
        (&report["errors"], &0.into())
    );
    let allowed = over_tcp(&desk, &format!("bench {uploads} --max-errors 100% --json")).expect(0, "");
    assert!(number(&json(allowed), "errors") > 0.0);

    let (_server, desk) = cpu_desk("--max-calls 3");
    let report = json(over_tcp(&desk, &format!("bench {uploads} --max-shed 100% --json")).expect(0, ""));
    assert_eq!(
        (&report["shed_by_reason"]["QUEUE_FULL"]["count"], &report["errors"]),
        (&report["shed"], &0.into())
    );
    over_tcp(&desk, &format!("bench {uploads}")).expect(1, "were shed (QUEUE_FULL), above --max-shed 1%");
}

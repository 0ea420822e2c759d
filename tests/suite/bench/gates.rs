//! Thresholds, counts, timeouts, mixes and baselines.

use serde_json::{Value, json};

use super::{SMALL_GEMM, bench, column, cpu_desk, json, number};

#[tokio::test]
async fn a_count_ends_the_run_and_a_percentile_needs_enough_requests() {
    let (_server, desk) = cpu_desk("");
    for flags in ["--clients 3 --depth 2", "--clients 2 --rate 500 --arrivals poisson", "--duration 1h"] {
        let report = bench(&desk, &format!("{SMALL_GEMM} --requests 101 --warmup 0s --max-p99 1h {flags}"));
        assert!(report["succeeded"] == 101 && number(&report, "load/duration_s") < 600.0, "{report}");
    }
    desk.run("bench ping --requests 3 --warmup 0s --max-p99 1h")
        .expect(1, "needs 100 requests, and the run has 3");
    desk.run("bench ping --requests 999 --warmup 0s --max-p999 1h").expect(1, "needs 1000 requests");
    desk.run("bench ping --requests 10 --warmup 0s --max-p999 1ns").expect(1, "above --max-p999");
}

#[tokio::test]
async fn a_request_past_its_timeout_fails_and_its_wait_counts() {
    let (_server, desk) = cpu_desk("");
    let ran = desk.run("bench gemm --shape 1500 --timeout 2ms --requests 2 --warmup 0s --no-check --json");
    let report = json(ran.expect(1, "2 of 2 requests failed (DEADLINE_EXCEEDED)"));
    assert!(number(&report, "latency_us/max") >= 2000.0);
}

#[tokio::test]
async fn a_replay_mixes_workloads_by_weight_with_figures_for_each() {
    let (_server, desk) = cpu_desk("");
    let lines = [
        r#"{"weight": 0.7, "shape": 4}"#,
        r#"{"weight": 0.2, "workload": "upload", "size": "1KiB", "name": "=small"}"#,
        r#"{"weight": 0.1, "workload": "ping"}"#,
    ];
    desk.write("mix.jsonl", lines.join("\n"));
    let report = bench(&desk, "gemm --replay mix.jsonl --requests 200 --warmup 0s -o out.csv");
    assert_eq!(column(&report["mix"], "succeeded"), [140.0, 40.0, 20.0]);
    assert_eq!(
        (&report["mix"][1]["name"], &report["mix"][1]["tflop_per_second"]),
        (&json!("upload =small"), &Value::Null)
    );
    assert!(std::fs::read_to_string(desk.path("out.csv")).unwrap().contains("\nmix,,upload =small,"));
    for (line, words) in [
        (r#"{"weight": 0}"#, "a number above 0"),
        (r#"{"weight": 1, "at": 0}"#, "keep one"),
        (r#"{"workload": "conv"}"#, "no workload \"conv\""),
        (r#"{"workload": "model"}"#, "give one as \"model\""),
        (r#"{"workload": "ping", "shape": 4}"#, "ping has no setting \"shape\""),
    ] {
        desk.write("mix.jsonl", line);
        desk.run("bench gemm --replay mix.jsonl").expect(2, words);
    }
}

/// Gives the stored sample, as if every request had taken this many times as long.
fn sample_scaled(factor: f64) -> Value {
    let mut report: Value = serde_json::from_str(include_str!("../samples/0.2/report.json")).unwrap();
    let scale = |figures: &mut Value| {
        figures["requests_per_second"] = json!(number(figures, "requests_per_second") / factor);
        for percentile in ["p50", "p99"] {
            figures["latency_us"][percentile] = json!(number(&figures["latency_us"], percentile) * factor);
        }
    };
    scale(&mut report);
    report["seconds"].as_array_mut().unwrap().iter_mut().for_each(scale);
    report
}

#[tokio::test]
async fn a_baseline_shows_the_changes_and_gates_on_them() {
    let (_server, desk) = cpu_desk("");
    let compare = |baseline: &Value, flags: &str| {
        desk.write("old.json", format!("\u{feff}{baseline}"));
        desk.run(&format!("bench ping --baseline old.json --duration 200ms --warmup 0s {flags}"))
    };
    let slow = sample_scaled(1e6);
    let text = compare(&slow, "--max-regression 10%").expect(0, "").stdout;
    assert!(text.contains("BASELINE") && text.contains("-100.0%") && !text.contains("REGRESSION"), "{text}");
    let fast = sample_scaled(1e-6);
    compare(&fast, "").expect(0, "");
    let report = json(compare(&fast, "--max-regression 10% --json").expect(1, "p50 is"));
    let regressions = report["changes"].as_array().unwrap().iter().map(|change| change["regression"] == true);
    assert_eq!(Vec::from_iter(regressions), [true; 3]);
    assert!(report["changes"][0]["spread_percent"].is_f64() && report["runs"].as_array().unwrap().len() == 3);
    compare(&report, "").expect(0, "");

    let with = |key: &str, value: Value| {
        let mut report = slow.clone();
        report[key] = value;
        report
    };
    let quick_tail = with("latency_us", json!({"p50": 1e9, "p99": 1e-3}));
    compare(&quick_tail, "--max-regression 10%").expect(1, "p99 is");
    compare(&with("devices", json!(["another"])), "").expect(0, "the baseline ran elsewhere: on another");
    compare(&with("version", json!(2)), "").expect(2, "version 2");
    compare(&with("complete", json!(false)), "").expect(2, "stopped early");
    let mut failed = with("errors", json!(9));
    failed["failures"] = json!(["9 requests failed"]);
    compare(&failed, "").expect(2, "its requests failed");
    compare(&json!({"p50": 1}), "").expect(2, "no JSON report");
    compare(&slow, "--depth 2").expect(2, "another --depth");
    compare(&slow, "--sweep depth=1").expect(2, "another --sweep");
    compare(&slow, "--find-rate 1s").expect(2, "another --find-rate");
    compare(&slow, "-o old.json").expect(2, "old.json");
    desk.run("bench upload --baseline old.json").expect(2, "measured \"ping\"");
    desk.run("bench ping --max-regression 10%").expect(2, "--baseline");
}

#[tokio::test]
async fn a_replay_fits_its_baseline_by_its_requests_and_not_by_its_path() {
    let (_server, desk) = cpu_desk("");
    let run = |flags: &str| desk.run(&format!("bench gemm --requests 4 --warmup 0s {flags}"));
    desk.write("mix.jsonl", "{\"weight\": 3, \"shape\": 4}\n{\"shape\": 8}");
    desk.write("other.jsonl", "{\"weight\": 1, \"shape\": 4}\n{\"shape\": 8}");
    run("--replay mix.jsonl -o old.json").expect(0, "");
    run("--replay ./mix.jsonl --baseline old.json").expect(0, "");
    for flags in ["--replay other.jsonl", "--replay mix.jsonl --dtype f64", "--replay mix.jsonl --inline", ""]
    {
        run(&format!("--baseline old.json {flags}")).expect(2, "replayed other requests");
    }
}

#[tokio::test]
async fn a_run_that_only_a_count_ends_gives_up_when_nothing_succeeds() {
    let (_server, desk) = cpu_desk("");
    desk.run("bench gemm --shape 1500 --timeout 1ms --requests 100000000 --warmup 0s --drain 1s --no-check")
        .expect(1, "no request has succeeded for 1");
}

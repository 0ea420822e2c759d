//! The forms of the report, and the exit status.

use std::collections::HashMap;
use std::process::{Command, Stdio};

use super::{BRIEFLY, SMALL_GEMM, cpu_desk, json, number};
use crate::support::desk::Ran;

#[tokio::test]
async fn text_json_and_csv_tell_the_same_and_keep_names_as_text() {
    let (_server, desk) = cpu_desk("");
    let name = "=a,\"b\"\x1b[2J.json";
    desk.write(name, include_str!("../../../examples/layer.json"));
    let ran = desk
        .run(&format!("bench launch {name} --sweep depth=1,2 {BRIEFLY} -o out.json -o out.csv"))
        .expect(0, "");
    let report: serde_json::Value = serde_json::from_reader(desk.open("out.json")).unwrap();
    assert_eq!(report["label"], format!("launch {name}, resident"));
    let shown = r#"launch =a,"b"\u{1b}[2J.json, resident"#;
    assert!(ran.stdout.contains(shown) && ran.stdout.contains(&format!("{} succeeded", report["requests"])));
    assert!(!(ran.stdout + &ran.stderr).contains('\x1b'));

    let rows: Result<Vec<HashMap<String, String>>, _> =
        csv::Reader::from_reader(desk.open("out.csv")).deserialize().collect();
    let (runs, seconds): (Vec<_>, Vec<_>) = rows.unwrap().into_iter().partition(|row| row["scope"] == "run");
    assert_eq!((runs.len(), runs[1]["run"].as_str(), runs[1]["workload"].as_str()), (2, "depth=2", shown));
    for (column, path) in
        [("requests", "requests"), ("p99_us", "latency_us/p99"), ("device_us", "split_us/device")]
    {
        assert_eq!(runs[1][column].parse(), Ok(number(&report, path)));
    }
    let counts = seconds
        .iter()
        .filter(|row| row["run"] == "depth=2")
        .map(|row| row["requests"].parse::<f64>().unwrap());
    assert_eq!(counts.sum::<f64>(), number(&report, "requests"));
    assert!(
        desk.run(&format!("bench ping {BRIEFLY} --csv")).stdout.starts_with("scope,run,workload,second,")
    );
}

#[tokio::test]
async fn thresholds_set_the_exit_status() {
    let (_server, desk) = cpu_desk("");
    let call = format!("bench {SMALL_GEMM} {BRIEFLY} --json");
    desk.run(&format!("{call} --max-p50 1h --min-rate 0.001 --max-shed 0")).expect(0, "");
    for threshold in ["--max-p50 1ns", "--max-p99 1ns", "--min-rate 1e9"] {
        let flag = threshold.split(' ').next().unwrap();
        let report = json(desk.run(&format!("{call} {threshold}")).expect(1, flag));
        assert_eq!(report["failures"].as_array().unwrap().len(), 1);
    }
    desk.run(&format!("{call} --sweep rate=10,200 --min-rate 11")).expect(1, "at rate=10, the rate is");

    let mut unread = desk.command(&format!("{call} --max-p99 1ns"));
    let mut unread = unread.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    drop(unread.stdout.take());
    assert_eq!(unread.wait().unwrap().code(), Some(1));
}

#[tokio::test]
async fn progress_shows_on_a_terminal_and_nowhere_else() {
    let (_server, desk) = cpu_desk("");
    let telegpu = desk.command("");
    let mut terminal = Command::new("script");
    for (name, value) in telegpu.get_envs() {
        terminal.env(name, value.unwrap_or_default());
    }
    terminal.env_remove("TELEGPU_CA").env("TELEGPU", telegpu.get_program()).env("TERM", "xterm");
    terminal.args(["-qec", r#"stty cols 100 rows 24; "$TELEGPU" bench ping --duration 1s"#, "/dev/null"]);
    let shown = Ran::from(terminal.output().unwrap()).expect(0, "").stdout;
    assert!(shown.contains("measuring") && shown.contains("/s, 0 errors, 0 shed"), "{shown}");
    assert!(!desk.run("bench ping --duration 1s").expect(0, "").stderr.contains("measuring"));
}

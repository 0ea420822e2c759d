//! Loops, replays, tokens, sweeps and the search.

use std::process::Stdio;

use super::{BRIEFLY, SMALL_GEMM, bench, column, cpu_desk, due, each, json, number};
use crate::support::desk::Desk;
use crate::support::lab::Lab;

#[tokio::test]
async fn a_rate_makes_that_many_requests_due_without_the_warm_up() {
    let (server, desk) = cpu_desk("");
    let report = bench(
        &desk,
        "launch --dim m=4 --rate 50 --clients 3 --threads 2 --duration 2s --warmup 1s --no-check",
    );
    assert_eq!(due(&report), 100.0);
    assert_eq!(column(&report["seconds"], "requests").iter().sum::<f64>(), number(&report, "requests"));
    assert!(number(&report, "elapsed_s") >= 2.0 && report["seconds"][1].is_object());
    assert!(server.cache().await.replays >= 150);

    let poisson = |seed| {
        due(&bench(&desk, &format!("ping --rate 200 --arrivals poisson --duration 500ms --seed {seed}")))
    };
    let counts = [1, 1, 2, 3].map(poisson);
    assert!(counts[0] == counts[1] && counts[2..] != counts[..2], "{counts:?}");
    assert!(counts.iter().all(|count| (60.0..140.0).contains(count)), "{counts:?}");
}

#[tokio::test]
async fn a_closed_loop_keeps_clients_times_depth_in_flight() {
    let (_server, desk) = cpu_desk("");
    let report = bench(&desk, "gemm --shape 128 --duration 1s --sweep clients=1,2 --sweep depth=1,4");
    let runs = report["runs"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(runs.iter().map(|run| &run["name"]))[1..3],
        ["clients=1 depth=4", "clients=2 depth=1"]
    );
    for (run, in_flight) in runs.iter().zip([1.0, 4.0, 2.0, 8.0]) {
        // Little's law, which holds at any speed.
        let mean = number(run, "requests_per_second") * number(run, "latency_us/mean") / 1e6;
        assert!(0.6 * in_flight < mean && mean < 1.01 * in_flight, "{mean} for {in_flight}");
    }
    assert_eq!((runs.len(), &report["requests"]), (4, &runs[3]["requests"]));
}

#[tokio::test]
async fn a_replay_sends_the_files_requests_at_its_times() {
    let (_server, desk) = cpu_desk("");
    std::fs::create_dir(desk.path("trace")).unwrap();
    desk.write_f32("trace/x.npy", "2, 2", &[1.0, 2.0, 3.0, 4.0]);
    let lines = [
        "\u{feff}# From a log.",
        r#"{"at": 1700000001.75, "shape": "2x3x5", "inline": true}"#,
        r#"{"at": 1700000000, "shape": 4.0, "dtype": null}"#,
        "",
        r#"{"at": 1700000000.25, "a": "x.npy", "b": "x.npy"}"#,
        r#"{"at": 1700000000.25, "shape": 4}"#,
    ];
    desk.write("trace/timed.jsonl", lines.join("\r\n"));
    let report = bench(&desk, "gemm --replay trace/timed.jsonl --clients 3 --warmup 0s");
    assert_eq!(each(&report, "tflop_per_second", 4e12), 60.0 + 128.0 + 16.0 + 128.0);
    assert_eq!((number(&report, "requests"), number(&report, "load/duration_s")), (4.0, 1.751));
    assert!(column(&report["seconds"], "requests")[1..].iter().sum::<f64>() >= 1.0, "{report}");
    assert_eq!(due(&bench(&desk, "gemm --replay trace/timed.jsonl --duration 300ms")), 3.0);

    desk.write("mix.jsonl", "{\"dim\": {\"m\": 1}}\n{\"dim.m\": 3}\n");
    let report = bench(&desk, "launch --dim n=5 --dim k=7 --replay mix.jsonl --rate 20 --duration 500ms");
    assert_eq!((due(&report), each(&report, "tflop_per_second", 1e12)), (10.0, 2.0 * 2.0 * 5.0 * 7.0));
}

#[tokio::test]
async fn connections_take_the_tokens_in_turn_and_none_is_printed() {
    let lab = Lab::start("cpu", "", &["ada", "bob"]);
    let desk = Desk::new(&lab.daemon.address);
    let [ada, bob] = ["ada", "bob"].map(|user| &lab.tokens[user]);
    desk.write("tokens", format!("{ada}\r\n# Bob's:\r\n  {bob} \r\n"));
    let flags =
        "--tokens tokens --clients 6 --connections 3 --rate 30 --duration 2s --json -o out.html -o out.csv";
    let running =
        desk.command(&format!("bench {SMALL_GEMM} {flags}")).stdout(Stdio::piped()).spawn().unwrap();
    crate::support::eventually("ada has two leases, and bob one", async || {
        let users = lab.connection("ada").usage().await.unwrap().users;
        ["ada", "bob"].map(|name| users.iter().find(|user| user.name == name).map(|user| user.leases))
            == [Some(2), Some(1)]
    })
    .await;
    let report = json(running.wait_with_output().unwrap().into());
    assert_eq!(
        [column(&report["tokens"], "line"), column(&report["tokens"], "requests")],
        [[1.0, 3.0], [40.0, 20.0]]
    );

    let mut said =
        ["out.html", "out.csv"].map(|name| std::fs::read_to_string(desk.path(name)).unwrap()).concat();
    for (tokens, code, words) in [
        (format!("{ada}\n{bob}x"), 1, "with the token on line 2"),
        (format!("{ada} {bob}"), 2, "tokens: line 1: it is not a token"),
    ] {
        desk.write("tokens", tokens);
        said += &desk.run(&format!("bench ping --tokens tokens {BRIEFLY}")).expect(code, words).stderr;
    }
    assert!([said, report.to_string()].iter().all(|text| !text.contains(ada) && !text.contains(bob)));
    assert!(lab.connection("ada").usage().await.unwrap().leases.is_empty());
}

#[tokio::test]
async fn the_search_reports_the_highest_rate_that_passed() {
    let (_server, desk) = cpu_desk("");
    let report = bench(&desk, "gemm --shape 128 --find-rate 5s --duration 200ms --warmup 0s");
    let highest = number(&report, "search/highest_rate");
    let passed = report["search"]["passed"].as_array().unwrap();
    assert_eq!((number(&report, "load/rate"), passed.contains(&false.into())), (highest, true));
    let end = |end: usize| report["search"]["interval"][end].as_f64();
    let low = end(0).unwrap_or(0.0);
    let high = end(1).unwrap_or(f64::INFINITY);
    assert!(low <= highest && highest < high);
    for (run, passed) in report["runs"].as_array().unwrap().iter().zip(passed).skip(1) {
        let rate = number(run, "load/rate");
        assert!(if passed == true { rate < high } else { rate > low }, "{}", report["search"]);
    }

    let ran =
        desk.run("bench ping --find-rate 1ns --duration 50ms --json").expect(1, "no rate that was tried");
    assert!(json(ran)["search"]["highest_rate"].is_null());
}

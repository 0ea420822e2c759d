//! Each workload does what it says, and counts it rightly.

use super::{BRIEFLY, bench, column, each, number};
use crate::support::desk::Desk;
use crate::support::{Backend, Server, on_both_backends};

on_both_backends!(
    every_workload_runs_with_its_defaults,
    products_of_every_type_pass_their_check_inline_and_resident,
    a_users_graph_is_checked_only_as_far_as_it_can_be,
);

async fn every_workload_runs_with_its_defaults(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = Desk::new(server.address());
    for workload in ["ping", "gemm", "launch", "upload", "download"] {
        let report = bench(&desk, &format!("{workload} {BRIEFLY}"));
        let [min, p50, p99, max] = ["min", "p50", "p99", "max"].map(|key| number(&report["latency_us"], key));
        assert!(0.0 < min && min <= p50 && p50 <= p99 && p99 <= max, "{report}");
        let [requests, errors, rate, elapsed] =
            ["requests", "errors", "requests_per_second", "elapsed_s"].map(|key| number(&report, key));
        assert_eq!((errors, (rate * elapsed).round()), (0.0, requests));
        assert!(report["devices"][0].as_str().unwrap().starts_with(&backend.label()));
        assert_eq!(number(&report, "check/checked") > 0.0, workload != "ping", "{report}");

        let split =
            ["held", "network", "queue", "transfer", "device"].map(|key| number(&report["split_us"], key));
        let mean = number(&report, "latency_us/mean");
        assert!((split.iter().sum::<f64>() / mean - 1.0).abs() < 0.002, "{report}");
        let computes = matches!(workload, "gemm" | "launch");
        let copies = workload.ends_with("load");
        assert_eq!(
            (split[4] > 0.0, report["tflop_per_second"].is_number()),
            (computes, computes),
            "{report}"
        );
        assert_eq!(report["gb_per_second"].is_number(), copies);
        if computes {
            assert_eq!((each(&report, "tflop_per_second", 1e12), split[3]), (2.0 * 512_f64.powi(3), 0.0));
        } else if copies {
            assert_eq!(each(&report, "gb_per_second", 1e9), f64::from(16 << 20));
        }
    }
    assert_eq!(server.device().await.leases, 0);
    server.assert_unharmed().await;
}

async fn products_of_every_type_pass_their_check_inline_and_resident(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = Desk::new(server.address());
    let sweeps = "--sweep inline=false,true --sweep dtype=f64,f32,f16,bf16,i8,f8e4m3";
    let report =
        bench(&desk, &format!("gemm --shape 33x17x65 {sweeps} --duration 50ms --check-every 0s --depth 3"));
    assert_eq!(column(&report["runs"], "check/wrong"), [0.0; 12]);
    assert!(column(&report["runs"], "check/checked").iter().all(|&checked| checked > 1.0), "{report}");
    let inline_f32 = &report["runs"][7];
    assert_eq!(inline_f32["label"], "gemm 33×17×65 f32, inline");
    assert_eq!(each(inline_f32, "gb_per_second", 1e9), f64::from(4 * (33 * 65 + 65 * 17 + 33 * 17)));
    assert_eq!(
        bench(&desk, &format!("gemm --shape 256 --tf32 {BRIEFLY}"))["label"],
        "gemm 256×256×256 tf32, resident"
    );
}

async fn a_users_graph_is_checked_only_as_far_as_it_can_be(backend: Backend) {
    let server = Server::start(backend, "");
    let desk = Desk::new(server.address());
    desk.write("layer.json", include_str!("../../../examples/layer.json"));
    desk.write("state.json", include_str!("../../../examples/power_iteration.json"));
    desk.write_f32("x.npy", "2, 3", &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    for flags in ["", "--inline", "--depth 4 --independent"] {
        let report = bench(&desk, &format!("launch layer.json --in x=x.npy --dim out=5 {flags} {BRIEFLY}"));
        assert_eq!(each(&report, "tflop_per_second", 1e12), 2.0 * 2.0 * 3.0 * 5.0);
        assert!(report["check"]["method"].as_str().unwrap().starts_with("for repeatability only"));
        assert!(number(&report, "check/checked") > 0.0);

        let report = bench(&desk, &format!("launch state.json --dim n=4 {flags} {BRIEFLY}"));
        assert_eq!(report["check"]["method"], "none: the graph has state, so its results vary");
        assert_eq!(number(&report, "check/checked"), 0.0);
    }
}

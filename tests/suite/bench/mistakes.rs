//! Wrong calls and files.

use super::{cpu_desk, json};
use crate::support::dead_address;
use crate::support::desk::Desk;

#[tokio::test]
async fn a_wrong_call_is_named_before_any_server_is_asked() {
    let (_held, address) = dead_address();
    let desk = Desk::new(&address);
    desk.write("timed", r#"{"at": 0}"#);
    desk.write("two", "one\ntwo\n");
    desk.write_f32("x.npy", "2, 3", &[0.0; 6]);
    for (call, words) in [
        ("ping --clients 0", "from 1 to 65536"),
        ("ping --clients 2000 --depth 2000", "lower --clients or --depth"),
        ("ping --clients 2 --connections 3", "raise --clients"),
        ("ping --threads 2", "each needs a connection"),
        ("ping --tokens two --clients 1", "2 tokens need a connection each"),
        ("ping --rate NaN", "requests a second"),
        ("ping --duration 5", "with its unit"),
        ("ping --duration 0s", "above 0"),
        ("ping --arrivals poisson", "give one with --rate"),
        ("ping --find-rate 1ms --rate 5", "cannot be used with"),
        ("ping --replay timed --rate 5", "timed says when each request is due"),
        ("ping --max-errors 101%", "a share such as"),
        ("ping -o out.txt", ".html, .json or .csv"),
        ("ping --sweep clients=1,,2", r#""clients" cannot be """#),
        ("ping --sweep depth=1 --sweep depth=2", "swept twice"),
        ("gemm --sweep size=1", r#"gemm has no setting "size"; it has clients,"#),
        ("gemm --shape 2x3", "one whole number above 0 or three"),
        ("gemm --shape 99999999999", "would pass 2⁶³ bytes"),
        ("gemm --dtype f16 --tf32", "tf32 is for f32"),
        ("gemm -a x.npy", "both -a and -b"),
        ("gemm -a x.npy -b x.npy", "A's columns must equal B's rows\n"),
        ("launch --dim z=2", r#"no dimension "z""#),
        ("launch --in z=x.npy", r#"no input "z""#),
        ("upload --size 0", "a size above 0"),
    ] {
        assert_eq!(desk.run(&format!("bench {call}")).expect(2, words).stdout, "");
    }
    for (lines, words) in [
        ("\n# Nothing.\n", "replay: the file holds no request"),
        ("{}\nat,size", "replay: line 2: it is not a JSON object"),
        ("{\"at\": 1}\n{}", "line 2: some lines have \"at\""),
        ("{\"at\": \"noon\"}", "line 1: \"at\" is \"noon\""),
        ("{\"at\": -1e308}\n{\"at\": 1e308}", "over a week"),
        ("{}\n{\"size\": \"big\"}", "replay: line 2: \"size\" cannot be \"big\""),
        ("{\"size\": [1]}", "is a list"),
        ("{\"shape\": 4}", "it has at, workload, weight, name, size, file"),
    ] {
        desk.write("replay", lines);
        desk.run("bench upload --size 8 --replay replay").expect(2, words);
    }
    desk.run("bench upload --size 4000PiB").expect(1, "this machine has no room");
    desk.run("bench ping -o absent/out.html").expect(1, "cannot write absent/out.html");
    desk.run("bench ping -o out.html").expect(1, &format!("cannot reach the server at {address}"));
    assert!(!desk.path("out.html").exists());
}

#[tokio::test]
async fn a_sweep_that_outgrows_the_device_reports_the_runs_before() {
    let (server, desk) = cpu_desk("--device-memory 1MiB");
    let ran = desk.run("bench gemm --sweep shape=8,1024,16 --duration 50ms --json");
    let report = json(ran.expect(1, "at shape=1024: the first request failed"));
    assert_eq!(
        (report["runs"].as_array().unwrap().len(), report["failures"].as_array().unwrap().len()),
        (1, 1)
    );
    assert_eq!(server.device().await.leases, 0);
}

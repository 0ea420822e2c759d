//! Cards that do not fit their libraries, or fail at real work, and what the server does about them.

use std::process::Stdio;

use serde_json::json;
use telegpu_client::DType::F32;
use telegpu_client::{Connection, Options, Reason};

use super::machine::{ALL_PASSED, Machine, TOOLKIT};
use crate::support::process::Daemon;
use crate::support::{assert_refused, tensor};

#[test]
fn a_card_in_exclusive_mode_says_who_holds_it() {
    let machine = Machine::healthy().set("FAKE_MODE", "3");
    machine.doctor("").only("warning DEVICE_EXCLUSIVE", &["private workers", "-c DEFAULT"]);
    let (id, name) = (std::process::id().to_string(), std::fs::read_to_string("/proc/self/comm").unwrap());
    let machine = machine.set("FAKE_FAULT", "cuDevicePrimaryCtxRetain 46").set("FAKE_HOLDER", &id);
    let holder = format!("held by process {id} ({})", name.trim());
    assert_eq!(
        machine
            .doctor("")
            .only("error DEVICE_TAKEN", &["exclusive mode", &holder, "private workers"])
            .verdicts(0),
        "pfsssssssssss"
    );
    machine.run("demo").expect(1, &holder);
}

#[test]
fn a_card_newer_than_the_compiler_gets_ptx() {
    let machine = Machine::healthy();
    let held = machine.doctor("--compile-target sm_86");
    let machine = machine.set("FAKE_NEWEST_TARGET", "86");
    for report in [held, machine.doctor("")] {
        report.only("info CARD_NEWER_THAN_COMPILER", &["is sm_90", "built as PTX for sm_86"]);
        assert_eq!(
            (report.verdicts(0).as_str(), &report.stage(0, "compiled kernel")["detail"]),
            (ALL_PASSED, &json!("PTX for sm_86"))
        );
    }
}

#[test]
fn a_card_older_than_the_libraries_gets_the_version_that_supports_it() {
    let machine =
        Machine::with_driver().toolkit(TOOLKIT, "13.0.2").set("FAKE_CUDA", "13000").set("FAKE_SM", "52");
    machine
        .doctor("")
        .only("error CARD_TOO_OLD", &["sm_52", "up to 12.9", "from CUDA 13.0", "nvidia-cublas-cu12==12.*"]);
    machine.run("demo").expect(1, "CARD_TOO_OLD");
    let machine = machine.toolkit("usr/local/cuda-12.9/lib64", "12.9.1");
    assert_eq!(machine.doctor("").troubles(&[]).verdicts(0), "ppppppppssssp");
    machine.set("FAKE_SM", "35").doctor("").only("error CARD_TOO_OLD", &["sm_35", "up to 11.8"]);
}

#[test]
fn an_invalid_image_sets_card_target_and_driver_side_by_side() {
    let mut machine = Machine::healthy();
    for status in [200, 209, 218, 222, 300] {
        machine = machine.set("FAKE_FAULT", &format!("cuModuleLoadDataEx {status}"));
        machine.doctor("").only(
            "error INVALID_IMAGE",
            &[&format!("error {status}"), "Card: sm_90. Target: sm_90", "Driver: CUDA 12.4"],
        );
    }
    let machine = machine.set("FAKE_FAULT", "").set("FAKE_NEWEST_TARGET", "86").set("FAKE_CUDA", "12020");
    machine.doctor("").has(
        "error INVALID_IMAGE",
        &["error 222", "Card: sm_90. Target: sm_86, from NVRTC 12.4 (PTX 8.4). Driver: CUDA 12.2"],
    );
}

#[test]
fn only_running_work_proves_health() {
    let mut machine = Machine::healthy();
    for (fault, finding, stage, verdicts) in [
        ("cublasLtCreate 1", "SELF_TEST_FAILED", "initialise", "pfsssssssssss"),
        ("cuMemAllocFromPoolAsync 2", "DEVICE_FULL", "allocate", "ppfssssssssss"),
        ("cuMemcpyDtoHAsync_v2 1", "SELF_TEST_FAILED", "copy", "pppfsssssssss"),
        ("cuLaunchKernel 700", "SELF_TEST_FAILED", "compiled kernel", "ppppfpppppppp"),
        ("cublasLtMatmul crash", "PROBE_CRASHED", "gemm f64", "pppppfsssssss"),
        ("multiply 1 14", "SELF_TEST_FAILED", "gemm bf16", "ppppppppfpppp"),
        ("cudnnBackendExecute 5000", "SELF_TEST_FAILED", "convolution", "pppppppppppfp"),
        ("cuGraphLaunch hang", "PROBE_HUNG", "capture and replay", "ppppppppppppf"),
    ] {
        machine = machine.set("FAKE_FAULT", fault);
        let report = machine.doctor(if fault.ends_with("hang") { "--probe-timeout 5s" } else { "" });
        assert_eq!(
            report
                .only(&format!("error {finding}"), &["device 0", &format!("stage \"{stage}\"")])
                .verdicts(0),
            verdicts
        );
    }
}

#[test]
fn a_fault_of_the_software_is_not_blamed_on_the_card() {
    let mut machine = Machine::healthy();
    for (fault, finding, words) in [
        ("cublasLtMatmul 8", "CUBLAS_UNUSABLE", "older than the card"),
        ("cublasLtMatmul 13", "SELF_TEST_FAILED", "--no-cublaslt"),
        ("cuDevicePrimaryCtxRetain 999", "UVM_BROKEN", "nvidia_uvm"),
    ] {
        machine = machine.set("FAKE_FAULT", fault);
        machine.doctor("").only(&format!("error {finding}"), &["device 0", words]);
    }
    let machine = machine.remove(TOOLKIT, "nvrtc").library(TOOLKIT, "nvrtc", "13.0.2").library(
        TOOLKIT,
        "nvrtc-builtins",
        "13.0.2",
    );
    let machine = machine.set("FAKE_FAULT", "").set("FAKE_CUDA", "13000");
    machine.doctor("--compile-target sm_70").only("error NVRTC_BROKEN", &["--compile-target is sm_70"]);
    machine
        .set("FAKE_SM", "61")
        .doctor("")
        .only("error CARD_TOO_OLD", &["sm_61", "up to 12.9", "nvrtc-cu12"]);
}

#[tokio::test]
async fn a_card_that_crashes_the_driver_or_multiplies_wrongly_is_not_served() {
    let machine = Machine::healthy().set("FAKE_DEVICES", "3").set("FAKE_FAULT", "cuDeviceGet crash 1");
    machine.doctor("").only("error SELF_TEST_FAILED", &["device 1", "crashed"]);
    let daemon = Daemon::start(machine.telegpud("").stderr(Stdio::null()));
    let devices = Connection::new(&daemon.address).unwrap().devices().await.unwrap();
    assert_eq!(Vec::from_iter(devices.iter().map(|device| device.index)), [0, 2]);
    machine.set("FAKE_FAULT", "multiply 1 1").run("demo").expect(1, "gemm f64");
}

#[tokio::test]
async fn metrics_carry_each_cards_telemetry() {
    let machine = Machine::healthy().set("FAKE_DEVICES", "2");
    let mut daemon = Daemon::start(machine.telegpud("--http 127.0.0.1:0").stderr(Stdio::null()));
    let page = crate::support::http_get(&daemon.announcement("monitoring on "), "/metrics");
    assert!(page.contains("telegpu_gpu_temperature_celsius{device=\"cuda:1\"} 41\n"), "{page}");
}

#[test]
fn telemetry_is_matched_by_uuid_and_heat_and_ecc_errors_are_warnings() {
    let machine = Machine::healthy().set("FAKE_DEVICES", "3").set("FAKE_THROTTLE", "4");
    let report = machine.doctor("");
    let degrees = [0, 1, 2]
        .map(|device| &report.troubles(&[]).json["devices"][device]["telemetry"]["temperature_celsius"]);
    assert_eq!(json!(degrees), json!([40, 41, 42]));
    let report = machine.set("FAKE_THROTTLE", "64").set("FAKE_ECC", "5").doctor("");
    report
        .has("warning DEVICE_THROTTLED", &["device 2", "heat"])
        .has("warning ECC_ERRORS", &["5 memory errors"]);
}

#[tokio::test]
async fn one_bad_device_of_eight_is_left_out_while_seven_serve() {
    let machine =
        Machine::healthy().library_without(TOOLKIT, "cublasLt", "12.4.5", "cublasLtMatmulDescCreate");
    let machine = machine.set("FAKE_DEVICES", "8").set("FAKE_FAULT", "cuGraphLaunch 719 5");
    let report = machine.doctor("");
    report
        .has("error SELF_TEST_FAILED", &["device 5", "719"])
        .troubles(&["SELF_TEST_FAILED", "CUBLASLT_INCOMPLETE"]);
    assert!((0..8).all(|device| (report.verdicts(device) == ALL_PASSED) == (device != 5)));

    let daemon = Daemon::start(machine.telegpud("--arena 2MiB").stderr(Stdio::null()));
    for device in [0, 1, 2, 3, 4, 6, 7] {
        let gpu = Options::default().device(device).connect(&daemon.address).await.unwrap();
        // The second is captured as a graph.
        for _ in 0..2 {
            let product =
                gpu.gemm(tensor(F32, &[1, 2], &[2.0, 3.0]), tensor(F32, &[2, 1], &[5.0, 7.0])).await;
            assert_eq!((product.unwrap().to_f64_vec(), gpu.device()), (vec![31.0], format!("cuda:{device}")));
        }
    }
    assert_refused(
        Options::default().device(5).connect(&daemon.address).await.map(drop),
        Reason::DeviceNotFound,
        "capture and replay",
    );
    let connection = Connection::new(&daemon.address).unwrap();
    for findings in [connection.server_info().await.unwrap().findings, connection.examine().await.unwrap().1]
    {
        let mut codes = Vec::from_iter(
            findings.iter().map(|finding| finding.code.as_str()).filter(|code| !code.starts_with("OPTIONAL")),
        );
        codes.sort();
        assert_eq!(codes, ["CUBLASLT_INCOMPLETE", "DEVICE_LEFT_OUT", "SELF_TEST_FAILED"]);
    }
}

#[tokio::test]
async fn a_server_does_not_take_its_own_hold_on_an_exclusive_card_for_a_fault() {
    let machine = Machine::healthy().set("FAKE_MODE", "3");
    let daemon = Daemon::start(machine.telegpud("").stderr(Stdio::null()));
    let (report, findings) = Connection::new(&daemon.address).unwrap().examine().await.unwrap();
    assert_eq!((findings[0].code.as_str(), findings[0].is_error()), ("DEVICE_EXCLUSIVE", false));
    assert!(report.devices[0].stages.iter().all(|stage| stage.detail.contains("the server holds it")));
}

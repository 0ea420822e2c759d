//! The doctor on a real card.

use std::process::Command;

use super::machine::Report;
use crate::support::desk::Ran;
use crate::support::process::command;

fn doctor(visible: Option<&str>) -> Report {
    let ran = command("telegpud")
        .args(["doctor", "--json"])
        .envs(visible.map(|value| ("CUDA_VISIBLE_DEVICES", value)))
        .output();
    Report::of(ran.unwrap().into(), "no root".to_owned())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda_the_report_agrees_with_nvidia_smi() {
    let report = doctor(None);
    let (device, driver) = (&report.json["devices"][0], &report.library("driver")["used"]["version"]);
    assert!(!report.verdicts(0).contains('f'), "{:#}", report.json);
    let fields =
        "--query-gpu=name,compute_cap,memory.total,enforced.power.limit,pcie.link.width.max,driver_version";
    let asked = Command::new("nvidia-smi")
        .args([fields, "--format=csv,noheader,nounits", "-i", device["uuid"].as_str().unwrap()])
        .output();
    let sm: u32 = device["architecture"].as_str().unwrap()[3..].parse().unwrap();
    let reported = format!(
        "{}, {}.{}, {}, {:.2}, {}, {}\n",
        device["name"].as_str().unwrap(),
        sm / 10,
        sm % 10,
        device["total_bytes"].as_u64().unwrap() >> 20,
        device["telemetry"]["power_limit_watts"].as_f64().unwrap(),
        device["telemetry"]["max_pcie_lanes"],
        driver.as_str().unwrap()
    );
    assert_eq!(reported, Ran::from(asked.unwrap()).stdout);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn on_cuda_an_empty_list_of_visible_devices_is_explained() {
    doctor(Some("")).only("error DEVICES_HIDDEN", &["CUDA_VISIBLE_DEVICES is \"\"", "This machine has GPU-"]);
}

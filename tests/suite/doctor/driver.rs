//! A driver that is missing, or does not start.

use super::machine::{DRIVER, Machine, SYSTEM, TOOLKIT};

const WSL_KERNEL: &str = "5.15.153.1-microsoft-standard-WSL2";

fn failing_with(status: u32) -> Machine {
    Machine::healthy().set("FAKE_FAULT", &format!("cuInit {status}"))
}

#[test]
fn a_machine_without_nvidia_is_no_error_and_tests_its_cpu() {
    let report = Machine::bare().doctor("--full");
    report.only("info NO_NVIDIA", &["no NVIDIA card or driver"]);
    assert_eq!(
        (&report.json["devices"][0]["label"], report.verdicts(0).as_str()),
        (&"cpu:0".into(), "spppppppppppppppp")
    );
    Machine::bare().run("demo --backend cuda").expect(1, "NO_NVIDIA");
}

#[test]
fn a_toolkit_is_no_driver_and_the_advice_fits_the_place() {
    let machine = Machine::bare().toolkit(TOOLKIT, "12.4.5");
    machine
        .doctor("")
        .only("info DRIVER_NOT_FOUND", &["toolkit at ~/usr/local/cuda does not contain the driver"]);
    let card = "sys/bus/pci/devices/0000:3b:00.0";
    let machine =
        machine.file(&format!("{card}/vendor"), "0x10de\n").file(&format!("{card}/class"), "0x030200\n");
    machine.doctor("").only(
        "error DRIVER_NOT_FOUND",
        &["0000:3b:00.0", "does not contain", "your distribution's NVIDIA driver"],
    );
    machine.run("demo").expect(1, "DRIVER_NOT_FOUND").expect(1, "--backend cpu");
    let machine = machine.file("proc/sys/kernel/osrelease", WSL_KERNEL);
    assert_eq!(
        machine.doctor("").only("error DRIVER_NOT_FOUND", &["driver in Windows"]).json["in_wsl"],
        true
    );
    let machine = machine.file(".dockerenv", "");
    assert_eq!(machine.doctor("").only("error DRIVER_NOT_FOUND", &["--gpus all"]).json["in_container"], true);
}

#[test]
fn a_file_that_is_no_driver_is_named_and_never_papered_over_with_the_cpu() {
    let machine = Machine::healthy()
        .library_without("odd", "cuda", DRIVER, "cuDriverGetVersion")
        .set("LD_LIBRARY_PATH", "~/odd");
    machine.doctor("").only(
        "error DRIVER_UNUSABLE",
        &["~/odd/libcuda.so.1 lacks cuDriverGetVersion", "not a working driver"],
    );
    for backend in ["auto", "cuda"] {
        machine
            .run(&format!("demo --backend {backend}"))
            .expect(1, "DRIVER_UNUSABLE")
            .expect(1, "--backend cpu");
    }
    machine
        .file("odd/libcuda.so.1", "")
        .doctor("")
        .only("error DRIVER_UNUSABLE", &["~/odd/libcuda.so.1 cannot be loaded", "too short"]);
}

#[test]
fn an_old_driver_is_told_from_a_broken_one() {
    let machine = Machine::healthy().library_without(SYSTEM, "cuda", DRIVER, "cuGraphExecUpdate_v2");
    machine.doctor("").only("error DRIVER_UNUSABLE", &["lacks cuGraphExecUpdate_v2"]);
    machine.set("FAKE_CUDA", "11080").doctor("").only("error DRIVER_TOO_OLD", &["CUDA up to 11.8", "525"]);
}

#[test]
fn a_stub_on_the_path_is_named() {
    let machine = Machine::healthy()
        .library("stubs", "cuda", DRIVER)
        .set("LD_LIBRARY_PATH", "~/stubs")
        .set("FAKE_FAULT", "cuDriverGetVersion 34");
    machine
        .doctor("")
        .only("error DRIVER_IS_STUB", &["~/stubs/libcuda.so.1 is the toolkit's stub", "Take ~/stubs/ off"]);
}

#[test]
fn a_stub_under_the_linkers_name_does_no_harm() {
    Machine::healthy()
        .file("stubs/libcuda.so", "")
        .set("LD_LIBRARY_PATH", "~/stubs")
        .doctor("")
        .troubles(&[]);
}

#[test]
fn a_linux_driver_under_wsl_is_said_to_shadow_the_windows_one() {
    let machine = failing_with(100).file("proc/sys/kernel/osrelease", WSL_KERNEL).library(
        "usr/lib/wsl/lib",
        "cuda",
        "1.1.0",
    );
    machine.doctor("").only(
        "error WSL_DRIVER_SHADOWED",
        &["~/usr/lib64/libcuda.so.1 shadows Windows's ~/usr/lib/wsl/lib/libcuda.so.1"],
    );
    let machine = machine.remove(SYSTEM, "cuda");
    machine.doctor("").only("error NO_DEVICE", &["driver in Windows"]);
    machine.set("FAKE_FAULT", "").doctor("").troubles(&[]);
}

#[test]
fn a_module_and_a_library_that_differ_are_both_given() {
    let upgraded = |machine: Machine| {
        machine.library(SYSTEM, "cuda", "560.35.03").library(SYSTEM, "nvidia-ml", "560.35.03")
    };
    let words = ["module is 550.54.15", "is 560.35.03", "Reboot", "rmmod"];
    let machine = upgraded(failing_with(803));
    machine.doctor("").only("error DRIVER_VERSION_MISMATCH", &words);
    let machine = machine.set("FAKE_FAULT", "cuInit 804");
    machine.doctor("").only("error DRIVER_VERSION_MISMATCH", &words);
    machine.set("FAKE_FAULT", "nvmlInit_v2 18").doctor("").only("warning DRIVER_VERSION_MISMATCH", &words);
}

#[test]
fn each_refusal_to_start_has_its_own_remedy() {
    let mut machine =
        Machine::healthy().library("compat", "cuda", "560.35.03").set("LD_LIBRARY_PATH", "~/compat");
    for (effect, finding, words) in [
        (
            "804",
            "COMPAT_UNSUPPORTED",
            ["~/compat/libcuda.so.560.35.03", "Remove the cuda-compat package", "upgrade the driver"],
        ),
        ("802", "FABRIC_MANAGER_DOWN", ["802", "systemctl", "nvidia-fabricmanager"]),
        ("999", "UVM_BROKEN", ["999", "suspended", "modprobe nvidia_uvm"]),
        ("100", "NO_DEVICE", ["no card", "100", "nvidia-smi"]),
        ("304", "DRIVER_INIT_FAILED", ["a fake error", "304", "dmesg"]),
        ("crash", "PROBE_CRASHED", ["~/compat/libcuda.so.1", "SIGKILL", "\"initialise\""]),
    ] {
        machine = machine.set("FAKE_FAULT", &format!("cuInit {effect}"));
        machine.doctor("").only(&format!("error {finding}"), &words);
        machine.run("demo").expect(1, finding);
    }
}

#[test]
fn a_driver_that_hangs_is_given_up() {
    let machine = Machine::with_driver().set("FAKE_FAULT", "cuInit hang");
    machine.doctor("--probe-timeout 3s").only("error PROBE_HUNG", &["no answer", "\"initialise\""]);
}

#[test]
fn hidden_devices_are_explained_and_uuids_are_valid_names() {
    let hide = |machine: Machine, value| machine.set("CUDA_VISIBLE_DEVICES", value);
    let machine = hide(Machine::healthy().set("FAKE_DEVICES", "2"), "");
    machine
        .doctor("")
        .only("error DEVICES_HIDDEN", &["CUDA_VISIBLE_DEVICES is \"\"", "hides every card", "GPU-00000000-"]);
    let machine = hide(machine, "7");
    machine.doctor("").only("error DEVICES_HIDDEN", &["is \"7\"", "MIG-"]);
    let machine = hide(machine, "0,gpu1");
    machine.doctor("").only("warning DEVICES_HIDDEN", &["is \"0,gpu1\"", "only the first 1"]);
    let machine = hide(machine, "GPU-00000000,MIG-00000000");
    machine.doctor("").troubles(&[]);
    hide(machine, "0").set("FAKE_DEVICES", "0").doctor("").only("error NO_DEVICE", &["no card"]);
}

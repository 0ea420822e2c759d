//! Containers, virtual GPUs, MIG and unified memory, as NVIDIA's documents describe them.

use std::process::Stdio;

use telegpu_client::DType::F32;
use telegpu_client::{Client, Reason};

use super::machine::{ALL_PASSED, DRIVER, Machine, SYSTEM, TOOLKIT};
use crate::support::process::Daemon;
use crate::support::{assert_refused, filled, http_get, tensor};

#[test]
fn a_driver_that_cannot_compile_ptx_is_not_blamed_on_the_card() {
    // Kernels are PTX only for a card that is newer than the compiler.
    let machine = Machine::healthy().set("FAKE_NEWEST_TARGET", "86").set("CUDA_DISABLE_PTX_JIT", "1");
    machine.doctor("").only("error PTX_JIT_DISABLED", &["error 223", "Unset CUDA_DISABLE_PTX_JIT"]);
    machine.run("demo").expect(1, "Unset CUDA_DISABLE_PTX_JIT");
    let machine = machine.set("CUDA_DISABLE_PTX_JIT", "0").set("FAKE_NEEDS_JIT", "1");
    machine.doctor("").only("error PTX_COMPILER_MISSING", &["error 221", "libnvidia-ptxjitcompiler", SYSTEM]);
}

#[test]
fn a_driver_off_the_loaders_path_finds_its_ptx_compiler_as_on_gke() {
    const MOUNT: &str = "usr/local/nvidia/lib64";
    let machine =
        Machine::bare().library(MOUNT, "cuda", DRIVER).library(MOUNT, "nvidia-ptxjitcompiler", DRIVER);
    let machine = machine.toolkit(TOOLKIT, "12.4.5").cudnn(TOOLKIT, "9.12.0");
    let report = machine.set("FAKE_NEEDS_JIT", "1").doctor("--compile-target sm_86");
    assert_eq!(report.troubles(&[]).verdicts(0), ALL_PASSED);
}

#[test]
fn a_pod_under_containerd_gets_advice_for_a_container() {
    let root_mount =
        "912 640 0:88 / / rw - overlay overlay rw,upperdir=/var/lib/containerd/snapshots/71/fs\n";
    let mount_on_a_node = "640 29 0:88 / /run/containerd/task/rootfs rw - overlay overlay rw\n";
    let machine =
        Machine::with_driver().set("FAKE_DEVICES", "0").file("proc/self/mountinfo", mount_on_a_node);
    machine.doctor("").only("error NO_DEVICE", &["sudo modprobe"]);

    let assert_is_pod = |machine: &Machine| {
        assert_eq!(
            machine.doctor("").only("error NO_DEVICE", &["nvidia.com/gpu"]).json["in_container"],
            true
        );
    };
    let machine = machine.file("proc/self/mountinfo", root_mount);
    assert_is_pod(&machine);
    let machine =
        machine.file("proc/self/mountinfo", "").file("proc/1/cgroup", "0::/kubepods/besteffort/pod7\n");
    assert_is_pod(&machine);
    let machine = machine.file("proc/1/cgroup", "0::/\n").set("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    assert_is_pod(&machine);
    machine.set("FAKE_FAULT", "cuInit 999").doctor("").only("error UVM_BROKEN", &["container's host"]);
}

#[tokio::test]
async fn a_vgpu_without_memory_pools_serves_on_plain_allocations() {
    let machine = Machine::healthy().set("FAKE_FAULT", "cuMemPoolCreate 801");
    assert_eq!(machine.doctor("").troubles(&[]).verdicts(0), ALL_PASSED);
    let daemon = Daemon::start(machine.telegpud("").stderr(Stdio::null()));
    let gpu = Client::connect(&daemon.address).await.unwrap();
    let kept = gpu.upload(&tensor(F32, &[1, 2], &[2.0, 3.0])).unwrap();
    // Later rounds get the blocks that earlier ones freed.
    for factor in [1.0, 2.0, 3.0] {
        let product = gpu.gemm(&kept, tensor(F32, &[2, 1], &[5.0 * factor, 7.0 * factor])).await;
        assert_eq!(product.unwrap().to_f64_vec(), [31.0 * factor]);
    }
}

#[test]
fn a_mig_instance_has_the_telemetry_of_its_card() {
    let machine = Machine::healthy().set("FAKE_DEVICES", "2").set("FAKE_MIG", "1");
    assert_eq!(machine.doctor("").json["devices"][1]["telemetry"]["temperature_celsius"], 41);
    let mut daemon = Daemon::start(machine.telegpud("--http 127.0.0.1:0").stderr(Stdio::null()));
    let page = http_get(&daemon.announcement("monitoring on "), "/metrics");
    assert!(page.contains("telegpu_gpu_temperature_celsius{device=\"cuda:1\"} 41\n"), "{page}");
}

/// The fake driver says that 100 MiB are free. The product has 256 MiB, of which the fake touches none.
#[tokio::test]
async fn unified_memory_that_seems_full_is_tried() {
    let allocate = async |machine: &Machine| {
        let daemon = Daemon::start(machine.telegpud("").stderr(Stdio::null()));
        let gpu = Client::connect(&daemon.address).await.unwrap();
        let zeros = gpu.gemm(filled(F32, &[1 << 24, 0], 0.0), filled(F32, &[0, 4], 0.0)).resident().unwrap();
        zeros.ready().await
    };
    let machine = Machine::healthy();
    assert_refused(allocate(&machine).await, Reason::OutOfMemory, "free some tensors");
    allocate(&machine.set("FAKE_INTEGRATED", "1")).await.unwrap();
}

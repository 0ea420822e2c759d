//! Finding the libraries, and what may be wrong with them.

use serde_json::json;

use super::machine::{ALL_PASSED, Machine, SYSTEM, TOOLKIT};

#[test]
fn a_healthy_machine_gets_a_short_report_with_no_secret() {
    let machine = Machine::healthy()
        .set("TELEGPU_TOKEN", "hunter2")
        .set("CUDA_API_KEY", "hunter2")
        .set("CUDA_MODULE_LOADING", "LAZY");
    let report = machine.doctor("");
    report.only(
        "info OPTIONAL_LIBRARY_MISSING",
        &["cuRAND, cuFFT, cuSOLVER, cuSPARSE, CUPTI", "does not need"],
    );
    let facts = ["driver_cuda_version", "kernel_module_version", "gemm_library", "ptx_version"]
        .map(|key| &report.json[key]);
    assert_eq!(json!(facts), json!(["12.4", "550.54.15", "cuBLASLt", "8.4"]));
    assert_eq!(
        (report.verdicts(0).as_str(), &report.stage(0, "compiled kernel")["detail"]),
        (ALL_PASSED, &json!("a cubin for sm_90"))
    );

    let text = machine.set("FAKE_DEVICES", "8").run("doctor").expect(0, "").stdout;
    assert!(
        text.contains("CUDA_MODULE_LOADING=LAZY") && text.contains("cuda:7") && text.lines().count() < 60,
        "{text}"
    );
    assert!(
        !text.contains("hunter2") && !text.contains('\x1b') && !report.json.to_string().contains("hunter2")
    );
}

#[test]
fn libraries_are_found_wherever_people_install_them() {
    let wheel = |prefix| format!("{prefix}/lib/python3.12/site-packages/nvidia/cu12/lib");
    let mut machine = Machine::with_driver();
    // From the last place to the first, so that each must win over all before it.
    for (variable, value, folder) in [
        ("HOME", "~/home", "home/.local/share/telegpu/libs/nvidia/cublas/lib"),
        ("VIRTUAL_ENV", "~/venv", &wheel("venv")),
        ("CONDA_PREFIX", "~/conda", "conda/lib"),
        ("UNUSED", "", "usr/local/cuda-12.4/lib64"),
        ("CUDA_HOME", "~/cuda", "cuda/lib64"),
        ("LD_LIBRARY_PATH", "~/absent:~/mine", "mine"),
        ("TELEGPU_LIBS", "~/app", &wheel("app")),
    ] {
        machine = machine.toolkit(folder, "12.4.5").cudnn(folder, "9.12.0").set(variable, value);
        let report = machine.doctor("");
        assert_eq!(
            report.troubles(&[]).library("cuBLAS")["used"]["path"],
            machine.path(&format!("{folder}/libcublas.so.12"))
        );
        assert_eq!(
            (&report.library("cuBLASLt")["used"]["version"], report.verdicts(0)),
            (&json!("12.4.5"), ALL_PASSED.into())
        );
    }
}

#[test]
fn a_user_with_only_a_driver_gets_one_command() {
    let machine = Machine::with_driver().set("FAKE_CUDA", "12020");
    let command = "`python3 -m pip install --upgrade --target ~/.local/share/telegpu/libs 'nvidia-cublas-cu12<12.3' 'nvidia-cuda-nvrtc-cu12<12.3' 'nvidia-cudnn-cu12==9.*'`";
    machine.doctor("").has("error CUBLAS_NOT_FOUND", &[command]).has("error NVRTC_MISSING", &[command]);
    machine.set("FAKE_CUDA", "13000").run("demo").expect(1, "'nvidia-cublas<13.2' 'nvidia-cuda-nvrtc<13.1'");
}

#[test]
fn a_newer_minor_version_works_and_a_newer_major_does_not() {
    let machine = Machine::healthy().set("FAKE_CUDA", "12020");
    let report = machine.doctor("");
    report
        .has("warning LIBRARY_NEWER_MINOR", &["NVRTC 12.4", "driver runs CUDA 12.2", "PTX"])
        .troubles(&["LIBRARY_NEWER_MINOR"; 2]);
    assert_eq!(report.verdicts(0), ALL_PASSED);

    let machine = Machine::healthy().toolkit("torch", "13.0.2").set("LD_LIBRARY_PATH", "~/torch");
    assert_eq!(machine.doctor("").troubles(&[]).library("cuBLAS")["used"]["version"], "12.4.5");
    machine
        .doctor("--libs ~/torch")
        .has("error LIBRARY_NEWER_MAJOR", &["cuBLASLt 13.0.2 at ~/torch/", "driver runs CUDA 12.4"]);
    machine.run("demo --libs ~/torch").expect(1, "LIBRARY_NEWER_MAJOR");
    machine.doctor("--libs ~/proc").only("warning LIBS_EMPTY", &["~/proc"]);
    machine.run("doctor --libs ~/absent").expect(2, "No such file");
}

#[test]
fn without_a_whole_cublaslt_gemms_go_on_through_cublas() {
    let machine = Machine::healthy().set("FAKE_FAULT", "cublasLtMatmul crash");
    assert_eq!(
        machine.doctor("--no-cublaslt").only("warning CUBLASLT_OFF", &["run on cuBLAS 12.4.5"]).verdicts(0),
        ALL_PASSED
    );

    let machine = machine.library_without(TOOLKIT, "cublasLt", "12.4.5", "cublasLtMatmulDescCreate");
    let report = machine.doctor("");
    report.only("warning CUBLASLT_INCOMPLETE", &["lacks cublasLtMatmulDescCreate", "run on cuBLAS 12.4.5"]);
    assert_eq!((&report.json["gemm_library"], report.verdicts(0).as_str()), (&json!("cuBLAS"), ALL_PASSED));
    assert_eq!(report.library("cuBLASLt")["missing_symbols"], json!(["cublasLtMatmulDescCreate"]));

    let machine = machine.library_without(TOOLKIT, "cublas", "12.4.5", "cublasSetMathMode");
    machine.doctor("").only("error CUBLAS_UNUSABLE", &["cublasLtMatmulDescCreate", "cublasSetMathMode"]);
    machine
        .remove(TOOLKIT, "cublasLt")
        .doctor("")
        .only("error CUBLAS_NOT_FOUND", &["libcublas.so.12 cannot load without it", "pip install"]);
}

#[test]
fn a_pair_from_two_installs_is_named_and_avoided_where_it_can_be() {
    let machine = Machine::healthy().library("conda", "cublasLt", "12.1.3").set("LD_LIBRARY_PATH", "~/conda");
    let words = [
        "cuBLAS 12.4.5 at ~/usr/local/cuda/lib64/libcublas.so.12",
        "cuBLASLt 12.1.3 at ~/conda/libcublasLt.so.12",
    ];
    assert_eq!(
        machine.doctor("").only("warning CUBLAS_MIXED", &words).library("cuBLASLt")["used"]["version"],
        "12.4.5"
    );
    let half_upgraded = Machine::healthy().remove(TOOLKIT, "cublas").library(TOOLKIT, "cublas", "12.1.3");
    half_upgraded.doctor("").only("warning CUBLAS_MIXED", &["cuBLAS 12.1.3", "cuBLASLt 12.4.5"]);
    half_upgraded
        .remove(TOOLKIT, "cublas")
        .doctor("")
        .only("warning CUBLAS_UNUSABLE", &["cuBLAS was not found"]);
    let report = machine.remove(TOOLKIT, "cublasLt").doctor("");
    assert_eq!(report.only("warning CUBLAS_MIXED", &words).library("cuBLASLt")["used"]["version"], "12.1.3");
}

#[test]
fn an_old_copy_that_shadows_a_newer_one_is_listed_with_all_others() {
    let wheel = "venv/lib/python3.9/site-packages/nvidia/cublas/lib";
    let machine = Machine::healthy().toolkit(wheel, "12.1.3").toolkit("conda/lib", "12.2.1");
    let report =
        machine.set("LD_LIBRARY_PATH", &format!("~/{wheel}")).set("CONDA_PREFIX", "~/conda").doctor("");
    let copies = format!(
        "12.1.3 at ~/{wheel}/libcublas.so.12 (LD_LIBRARY_PATH, used); 12.4.5 at ~/{TOOLKIT}/libcublas.so.12 (toolkit); 12.2.1 at ~/conda/lib/libcublas.so.12 (conda or pip)"
    );
    report.has("warning LIBRARY_SHADOWED", &[&copies, "--libs ~/usr/local/cuda/lib64/"]);
    assert_eq!(report.library("NVRTC")["others"].as_array().unwrap().len(), 2);
}

#[test]
fn optional_libraries_are_only_lines_in_the_report() {
    let machine = Machine::healthy().library(TOOLKIT, "cufft", "11.2.1");
    let report = machine.doctor("");
    report.only("info OPTIONAL_LIBRARY_BROKEN", &["cuFFT 11.2.1", "lacks cufftCreate"]);
    report.has("info OPTIONAL_LIBRARY_MISSING", &["cuRAND, cuSOLVER, cuSPARSE, CUPTI"]);
}

#[test]
fn without_nvml_there_is_less_telemetry_and_computing_goes_on() {
    let mut machine = Machine::healthy();
    for (fault, words) in [
        ("nvmlInit_v2 4", "permission"),
        ("nvmlInit_v2 crash", "crashed"),
        ("nvmlDeviceGetUtilizationRates 4", "MIG and WSL"),
    ] {
        machine = machine.set("FAKE_FAULT", fault);
        assert_eq!(machine.doctor("").only("info NVML_UNAVAILABLE", &[words]).verdicts(0), ALL_PASSED);
    }
    let report = machine.remove(SYSTEM, "nvidia-ml").doctor("");
    let device = &report.only("info NVML_UNAVAILABLE", &["missing"]).json["devices"][0];
    assert_eq!((&device["telemetry"], &device["total_bytes"]), (&json!(null), &json!(1 << 30)));
}

#[test]
fn a_gpu_needs_the_compiler_and_its_builtins_but_no_header() {
    let machine = Machine::healthy();
    std::fs::remove_file(machine.path("usr/local/cuda/include/cuda_fp16.h")).unwrap();
    assert_eq!(
        machine.doctor("").only("info HEADERS_MISSING", &["cuda_fp16.h", "All of telegpu works"]).verdicts(0),
        ALL_PASSED
    );
    let machine = machine.remove(TOOLKIT, "nvrtc-builtins");
    machine.doctor("").only("error NVRTC_BROKEN", &["libnvrtc-builtins is missing"]);
    let machine = machine.remove(TOOLKIT, "nvrtc");
    machine.doctor("").only("error NVRTC_MISSING", &["cannot compile", "nvidia-cuda-nvrtc"]);
    machine.run("demo").expect(1, "NVRTC_MISSING");
}

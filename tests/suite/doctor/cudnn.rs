//! What may be wrong with cuDNN, none of which keeps the server from working.

use super::machine::{ALL_BUT_CUDNN, Machine, TOOLKIT};

#[test]
fn each_defect_is_named_with_what_gets_slower() {
    let without_symbol =
        Machine::healthy().library_without(TOOLKIT, "cudnn", "9.12.0", "cudnnBackendFinalize");
    let cases = [
        (Machine::healthy().remove(TOOLKIT, "cudnn"), "CUDNN_MISSING", "is missing"),
        (Machine::healthy().cudnn(TOOLKIT, "9.10.1"), "CUDNN_TOO_OLD", "is older than 9.10.2"),
        (
            Machine::healthy().remove(TOOLKIT, "cudnn").library(TOOLKIT, "cudnn", "8.9.7"),
            "CUDNN_TOO_OLD",
            "8.9.7",
        ),
        (without_symbol, "CUDNN_BROKEN", "lacks cudnnBackendFinalize"),
        (
            Machine::healthy().remove(TOOLKIT, "cudnn_heuristic"),
            "CUDNN_BROKEN",
            "lacks libcudnn_heuristic.so.9",
        ),
        (
            Machine::healthy().set("FAKE_FAULT", "cudnnGetProperty crash"),
            "CUDNN_BROKEN",
            "libcudnn.so.9 crashed",
        ),
        (
            Machine::healthy().library(TOOLKIT, "cudnn_graph", "9.1.0"),
            "CUDNN_MIXED",
            "libcudnn_graph.so.9.1.0",
        ),
        (
            Machine::healthy().set("FAKE_CUDNN_CUDA", "13000"),
            "CUDNN_MIXED",
            "is for CUDA 13, and the cuBLASLt in use is for CUDA 12",
        ),
    ];
    for (machine, code, cause) in cases {
        let report = machine.doctor("");
        report.only(
            &format!("warning {code}"),
            &[cause, "attention runs on telegpu's own kernel", "nvidia-cudnn-cu12"],
        );
        assert_eq!(report.verdicts(0), ALL_BUT_CUDNN);
    }
    Machine::healthy().doctor("--no-cudnn").only("warning CUDNN_OFF", &["drop --no-cudnn"]);
}

#[test]
fn a_usable_copy_is_preferred_to_an_earlier_one() {
    let machine = Machine::healthy().cudnn("old", "9.1.0");
    let folder = machine.path("old");
    let report = machine.set("LD_LIBRARY_PATH", &folder).doctor("");
    assert_eq!(report.library("cuDNN")["used"]["version"], "9.12.0");
    report.only("info LIBRARY_SHADOWED", &["an older cuDNN", "passes over"]);
}

//! Plain `Tensor` code over TCP, against the same code on CuPy or PyTorch in process. `scripts/tensor_programs.py` has it.

use anyhow::{Result, ensure};

use crate::child::Child;
use crate::{Bench, geometric_mean, report};

const PROGRAMS: [&str; 6] = [
    "heat 256 float64",
    "heat 4096 float32",
    "k_means 20000 float64",
    "k_means 1000000 float32",
    "black_scholes 100000 float64",
    "black_scholes 20000000 float32",
];
/// Each of these is a chain of [`STEPS`] operations.
const CHAINS: [&str; 2] = ["additions 1000 float32", "layers 64 float32"];
const STEPS: f64 = 2000.0;

/// The seconds of the first run, and of a later one.
struct Times {
    first: f64,
    later: f64,
}

pub fn run(bench: &Bench) -> Result<()> {
    let python = &mut Child::python_with("tensor_programs.py", &[&bench.daemon.address])?;
    let mut ratios = Vec::new();
    for case in PROGRAMS {
        let [own, peer] = compare(python, "cupy", case)?;
        let ratio = peer.later / own.later;
        let later = format!("{:.1} against {:.1} ms", own.later * 1e3, peer.later * 1e3);
        let measured =
            format!("{ratio:.2}× ({later}; at first {:.2} against {:.2} s)", own.first, peer.first);
        report(&format!("`{case}`, against CuPy"), measured, "≥ 1× as fast", ratio >= 1.0);
        ratios.push(ratio);
    }
    let mean = geometric_mean(&ratios);
    report("the geometric mean of those", format!("{mean:.2}×"), "≥ 2×", mean >= 2.0);
    for case in CHAINS {
        let [own, peer] = compare(python, "torch", case)?.map(|times| times.later * 1e6 / STEPS);
        let measured = format!("{:.2}× ({own:.1} against {peer:.1} µs)", own / peer);
        report(
            &format!("an operation of `{case}`, against eager PyTorch"),
            measured,
            "≤ 1× the time",
            own <= peer,
        );
    }
    Ok(())
}

fn compare(python: &mut Child, peer: &str, case: &str) -> Result<[Times; 2]> {
    let mut measure = |library| -> Result<_> {
        let first = python.ask(&format!("first_seconds {library} {case}"))?;
        let result = python.ask(&format!("result {library} {case}"))?;
        Ok((Times { first, later: python.ask(&format!("seconds {library} {case}"))? }, result))
    };
    let (own, actual) = measure("telegpu")?;
    let (theirs, expected) = measure(peer)?;
    ensure!((actual / expected - 1.0).abs() < 1e-3, "{case} gives {actual}, and {expected} on {peer}");
    Ok([own, theirs])
}

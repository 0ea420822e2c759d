//! A training step on the device "telegpu" over TCP, against eager PyTorch on the same card. `scripts/training_steps.py` has them.

use anyhow::Result;

use crate::child::Child;
use crate::{Bench, report};

/// Each has a model, a way to run it, and the most that its time may be of eager PyTorch's.
const STEPS: [(&str, &str, f64); 6] = [
    ("MLP", "plain", 1.5),
    ("MLP", "captured", 1.0 / 3.0),
    ("ResNet-18", "plain", 1.5),
    ("ResNet-18", "captured", 1.0 / 3.0),
    ("ResNet-50", "plain", 1.0),
    ("GPT-2", "plain", 1.0),
];

pub fn run(bench: &Bench) -> Result<()> {
    let mut remote = Child::python_with("training_steps.py", &[&bench.daemon.address])?;
    let mut local = Child::python("training_steps.py")?;
    for (model, way, most) in STEPS {
        let own = remote.ask(&format!("seconds {model} {way}"))? * 1e3;
        let eager = local.ask(&format!("seconds {model} plain"))? * 1e3;
        let measured = format!("{:.2}× ({own:.2} against {eager:.2} ms)", own / eager);
        let target = format!("≤ {most:.2}× the time");
        report(
            &format!("a {way} step of {model}, against eager PyTorch"),
            measured,
            &target,
            own <= most * eager,
        );
    }
    Ok(())
}

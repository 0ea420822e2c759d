//! Training steps on the device "telegpu" over TCP, against local PyTorch on the same card. `scripts/training_steps.py` has them.

use std::time::Duration;

use anyhow::Result;

use crate::child::Child;
use crate::lab::Lab;
use crate::{Bench, backend, link, report};

const SMALL_MODELS: [&str; 2] = ["MLP", "ResNet-18"];
const LARGE_MODELS: [&str; 2] = ["ResNet-50", "GPT-2"];
const STUDENTS: [&str; 4] = ["first", "second", "third", "fourth"];
const MEMORY_POLL: Duration = Duration::from_millis(2);
const GIB: f64 = (1 << 30) as f64;

fn trainer(device: &str) -> Result<Child> {
    Child::python_with("training_steps.py", &[device])
}

/// This thread goes on with its tasks meanwhile, such as the slow link.
async fn ask(child: &mut Child, question: &str) -> Result<f64> {
    child.tell(question)?;
    child.answer_later().await
}

/// Each model gets a new server, so that no other's memory counts.
async fn prepared(remote: &mut Child, model: &str, way: &str) -> Result<Bench> {
    let bench = Bench::start(backend()).await?;
    remote.ask(&format!("use {}", bench.daemon.address))?;
    remote.ask(&format!("prepare {model} {way}"))?;
    Ok(bench)
}

fn report_time(what: String, [own, other]: [f64; 2], most: f64) {
    let measured = format!("{:.2}× ({:.2} against {:.2} ms)", own / other, own * 1e3, other * 1e3);
    report(&what, measured, &format!("≤ {most:.2}× the time"), own <= most * other);
}

pub async fn against_eager() -> Result<()> {
    let [mut remote, mut local] = [trainer("telegpu")?, trainer("cuda")?];
    for model in SMALL_MODELS {
        local.ask(&format!("prepare {model} plain"))?;
        for (way, most) in [("plain", 1.5), ("captured", 1.0 / 3.0)] {
            let bench = prepared(&mut remote, model, way).await?;
            let times = [remote.ask("seconds")?, local.ask("seconds")?];
            report_time(format!("a {way} step of {model}, against eager PyTorch"), times, most);
            if model == "ResNet-18" {
                ask(&mut remote, &format!("use {}", link::far_address(&bench).await?)).await?;
                ask(&mut remote, &format!("prepare {model} {way}")).await?;
                let far = ask(&mut remote, "seconds 200").await?;
                report_time(
                    format!("a {way} step of {model} over a link of 10 ms, against loopback"),
                    [far, times[0]],
                    1.1,
                );
            }
        }
    }
    for model in LARGE_MODELS {
        local.ask(&format!("prepare {model} plain"))?;
        let bench = prepared(&mut remote, model, "plain").await?;
        let times = [remote.ask("seconds 20")?, local.ask("seconds 20")?];
        report_time(format!("a plain step of {model}, against eager PyTorch"), times, 1.0);
        let [own, eager] =
            [peak_bytes(&bench, &mut remote).await?, local.ask("peak_bytes")?].map(|bytes| bytes / GIB);
        let measured = format!("{:.2}× ({own:.2} against {eager:.2} GiB)", own / eager);
        report(
            &format!("the peak memory of {model}, against eager PyTorch"),
            measured,
            "≤ 1.25×",
            own <= 1.25 * eager,
        );
    }
    Ok(())
}

/// This is all that counts towards the user's quota, so it includes the scratch of cached plans.
async fn peak_bytes(bench: &Bench, remote: &mut Child) -> Result<f64> {
    let mut steps = std::pin::pin!(ask(remote, "rate 1"));
    let mut peak = 0;
    loop {
        tokio::select! {
            outcome = &mut steps => return outcome.map(|_| peak as f64),
            () = tokio::time::sleep(MEMORY_POLL) => {}
        }
        peak = peak.max(bench.gpu.connection().usage().await?.users[0].memory_bytes);
    }
}

pub async fn against_compiled() -> Result<()> {
    let mut remote = trainer("telegpu")?;
    // PyTorch compiles for a minute or more, which both models do side by side.
    let mut locals = [trainer("cuda")?, trainer("cuda")?];
    for (local, model) in locals.iter_mut().zip(LARGE_MODELS) {
        local.tell(&format!("prepare {model} compiled"))?;
    }
    locals.iter_mut().try_for_each(|local| local.answer().map(drop))?;
    for (local, model) in locals.iter_mut().zip(LARGE_MODELS) {
        for way in ["compiled", "captured"] {
            let _bench = prepared(&mut remote, model, way).await?;
            let times = [remote.ask("seconds 20")?, local.ask("seconds 20")?];
            report_time(format!("a {way} step of {model}, against torch.compile"), times, 1.15);
        }
    }
    Ok(())
}

fn ask_all(children: &mut [Child], question: &str) -> Result<Vec<f64>> {
    children.iter_mut().try_for_each(|child| child.tell(question))?;
    children.iter_mut().map(Child::answer).collect()
}

pub fn students() -> Result<()> {
    let lab = Lab::start(backend(), "", &STUDENTS);
    let trainers = |device| STUDENTS.iter().map(|_| trainer(device)).collect::<Result<Vec<_>>>();
    let [mut remote, mut local] = [trainers("telegpu")?, trainers("cuda")?];
    for (student, name) in remote.iter_mut().zip(STUDENTS) {
        student.ask(&format!("use {} {}", lab.daemon.address, lab.tokens[name]))?;
    }
    ask_all(&mut remote, "prepare ResNet-18 captured")?;
    ask_all(&mut local, "prepare ResNet-18 plain")?;
    let alone = remote[0].ask("rate 3")?;
    let rates = ask_all(&mut remote, "rate 4")?;
    let eager: f64 = ask_all(&mut local, "rate 4")?.iter().sum();

    let total: f64 = rates.iter().sum();
    let measured = format!(
        "{:.0}% ({total:.0} against {alone:.0} steps a second), and {:.2}× four local eager processes",
        100.0 * total / alone,
        total / eager
    );
    report(
        "four students with a captured ResNet-18, against one alone",
        measured,
        "≥ 90%",
        total >= 0.9 * alone,
    );
    let spread =
        rates.iter().copied().fold(0.0, f64::max) / rates.iter().copied().fold(f64::MAX, f64::min) - 1.0;
    report(
        "the quickest student's lead over the slowest",
        format!("{:.1}%", 100.0 * spread),
        "≤ 10%",
        spread <= 0.1,
    );
    Ok(())
}

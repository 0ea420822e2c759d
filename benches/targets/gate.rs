//! Whether the load tester can gate a release: it must pass a server that is unchanged, and fail one that is slower.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::process::command;
use crate::{Bench, median, report};

const COMPARISONS: usize = 10;
const ADDED_SHARE: f64 = 0.2;
const SEARCHES: usize = 3;

/// Every run goes through this, so the runs differ only in how long it holds the replies back.
struct Relay {
    address: String,
    delay_ns: Arc<AtomicU64>,
}

impl Relay {
    fn to(server: String) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let relay = Self { address: listener.local_addr()?.to_string(), delay_ns: Arc::default() };
        let delay_ns = relay.delay_ns.clone();
        thread::spawn(move || -> std::io::Result<()> {
            loop {
                let (near, _) = listener.accept()?;
                let far = TcpStream::connect(&server)?;
                copy(near.try_clone()?, far.try_clone()?, Arc::default())?;
                copy(far, near, delay_ns.clone())?;
            }
        });
        Ok(relay)
    }
}

fn copy(mut source: TcpStream, mut target: TcpStream, delay_ns: Arc<AtomicU64>) -> std::io::Result<()> {
    target.set_nodelay(true)?;
    thread::spawn(move || {
        let mut bytes = vec![0; 1 << 16];
        while let Ok(count @ 1..) = source.read(&mut bytes) {
            // A sleep would overshoot a delay of some microseconds many times over.
            let due = Instant::now() + Duration::from_nanos(delay_ns.load(Relaxed));
            while Instant::now() < due {
                std::hint::spin_loop();
            }
            drop(target.write_all(&bytes[..count]));
        }
        target.shutdown(Shutdown::Write)
    });
    Ok(())
}

/// Gives the report of `telegpu bench launch`, whatever its exit status.
fn launch(address: &str, duration: &str, flags: &[&str]) -> Result<Value> {
    let arguments =
        ["bench", "launch", "--no-same-host", "--duration", duration, "--json", "--server", address];
    let output = command("telegpu").args(arguments).args(flags).output()?;
    serde_json::from_slice(&output.stdout)
        .with_context(|| String::from_utf8_lossy(&output.stderr).into_owned())
}

fn number(value: &Value) -> Result<f64> {
    value.as_f64().context("the report lacks a figure")
}

fn p50s_of(report: &Value) -> Result<Vec<f64>> {
    let runs = report["runs"].as_array().context("the report has no runs")?;
    runs.iter().map(|run| number(&run["latency_us"]["p50"])).collect()
}

/// The comparisons of one kind.
#[derive(Default)]
struct Verdicts {
    alarms: usize,
    runs: usize,
    p50_percents: Vec<f64>,
}

impl Verdicts {
    fn add(&mut self, report: &Value) -> Result<()> {
        let changes = report["changes"].as_array().context("the report has no changes")?;
        let is_alarm = changes.iter().any(|change| change["regression"] == true);
        ensure!(is_alarm || report["failures"][0].is_null(), "the run failed: {}", report["failures"]);
        self.alarms += usize::from(is_alarm);
        self.runs += report["runs"].as_array().map_or(1, Vec::len);
        self.p50_percents.push(number(&changes[0]["percent"])?);
        eprintln!("{}", changes[0]);
        Ok(())
    }

    fn report(mut self, what: &str, wrong: usize) {
        self.p50_percents.sort_by(f64::total_cmp);
        let least = self.p50_percents[0];
        let most = self.p50_percents[COMPARISONS - 1];
        let measured =
            format!("{wrong} (p50 changed by {least:+.1}% to {most:+.1}%; {} runs in all)", self.runs);
        report(what, measured, "≤ 1", wrong <= 1);
    }
}

pub fn comparisons(bench: &Bench) -> Result<()> {
    let relay = Relay::to(bench.daemon.address.clone())?;
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("baseline.json").display().to_string();
    let compare = || launch(&relay.address, "2s", &["--baseline", &path, "--max-regression", "10%"]);
    let mut unchanged = Verdicts::default();
    let mut slowed = Verdicts::default();
    for _ in 0..COMPARISONS {
        relay.delay_ns.store(0, Relaxed);
        let baseline = launch(&relay.address, "2s", &["--repeat", "3", "-o", &path])?;
        unchanged.add(&compare()?)?;
        let p50_ns = 1e3 * median(p50s_of(&baseline)?);
        relay.delay_ns.store((ADDED_SHARE * p50_ns) as u64, Relaxed);
        slowed.add(&compare()?)?;
    }
    let false_alarms = unchanged.alarms;
    let misses = COMPARISONS - slowed.alarms;
    unchanged.report("false alarms in 10 comparisons of an unchanged server", false_alarms);
    slowed.report("misses in 10 comparisons with 20% more latency", misses);
    Ok(())
}

pub fn searches(bench: &Bench) -> Result<()> {
    let mut results = Vec::new();
    for _ in 0..SEARCHES {
        let report = launch(&bench.daemon.address, "1s", &["--find-rate", "20ms"])?;
        let search = &report["search"];
        let [low, high] = [0, 1].map(|end| search["interval"][end].as_f64().unwrap_or(f64::NAN));
        results.push(format!("{} ({low} to {high})", number(&search["highest_rate"])?));
    }
    println!("     three searches for the highest rate with a p99 within 20 ms: {}", results.join(", "));
    Ok(())
}

//! `telegpu bench`.

mod answers;
mod browser;
mod gates;
mod loads;
mod mistakes;
mod reports;
mod trouble;
mod workloads;

use serde_json::Value;

use crate::support::desk::{Desk, Ran};
use crate::support::{Backend, Server};

const BRIEFLY: &str = "--duration 200ms";
const SMALL_GEMM: &str = "gemm --shape 8";

fn cpu_desk(flags: &str) -> (Server, Desk) {
    let server = Server::start(Backend::Cpu, flags);
    let desk = Desk::new(server.address());
    (server, desk)
}

#[track_caller]
fn json(ran: Ran) -> Value {
    serde_json::from_str(&ran.stdout).unwrap_or_else(|error| panic!("{error}: {}{}", ran.stdout, ran.stderr))
}

/// The report of a run that must succeed.
#[track_caller]
fn bench(desk: &Desk, arguments: &str) -> Value {
    json(desk.run(&format!("bench {arguments} --json")).expect(0, ""))
}

/// For tests about what happens on the network, which shared memory would go around.
fn over_tcp(desk: &Desk, arguments: &str) -> Ran {
    desk.command(arguments).env("TELEGPU_NO_SAME_HOST", "1").output().unwrap().into()
}

/// `path` is like `latency_us/p99`.
#[track_caller]
fn number(report: &Value, path: &str) -> f64 {
    report
        .pointer(&format!("/{path}"))
        .and_then(Value::as_f64)
        .unwrap_or_else(|| panic!("no {path}: {report}"))
}

fn column(list: &Value, path: &str) -> Vec<f64> {
    list.as_array().unwrap().iter().map(|item| number(item, path)).collect()
}

/// Every request that was due, however slow the machine.
fn due(report: &Value) -> f64 {
    number(report, "requests") + number(report, "unsent")
}

/// What one request comes to, from a rate of it.
fn each(report: &Value, rate: &str, unit: f64) -> f64 {
    (number(report, rate) * unit / number(report, "requests_per_second")).round()
}

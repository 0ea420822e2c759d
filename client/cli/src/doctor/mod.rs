//! `telegpu doctor`.

mod link;

use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use telegpu_client::Connection;
use telegpu_client::diagnostics::{
    Device, Finding, MachineReport, ServerInfo, Severity, findings_text, machine_text,
};
use telegpu_graph::{Size, printable};

use crate::remote::Remote;
use link::Link;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Args)]
pub struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Report {
    client_version: &'static str,
    address: String,
    link: Link,
    server: Option<ServerInfo>,
    machine: Option<MachineReport>,
    devices: Vec<Device>,
    findings: Vec<Finding>,
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let connection = remote.connection()?;
    let mut report =
        Report { client_version: VERSION, address: connection.address().to_owned(), ..Report::default() };
    match connection.check().await {
        Ok(server) => {
            report.server = Some(server);
            if let Err(error) = report.examine(remote, &connection).await {
                let message = format!("the server answers, but a call failed: {error:#}");
                report.findings.push(Finding::new(
                    "CALL_FAILED",
                    Severity::Error,
                    message,
                    "Mend the other findings first, or read the server's log",
                ));
            }
        }
        Err(finding) => report.findings.push(finding),
    }
    report.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
    let text = if arguments.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.text() };
    let printed = std::io::stdout().write_all(text.as_bytes());
    ensure!(!report.findings.iter().any(Finding::is_error), "something does not work; see the findings");
    Ok(printed?)
}

impl Report {
    async fn examine(&mut self, remote: &Remote, connection: &Connection) -> Result<()> {
        // Before the measurements add to the counters.
        self.devices = connection.devices().await?;
        self.devices.retain(|device| remote.device.is_none_or(|index| device.index == index));
        self.link.ping(connection).await?;
        let (machine, findings) = connection.examine().await?;
        self.findings = findings;
        self.findings.extend((machine.version != VERSION).then(|| {
            let message = format!("the client is {VERSION} and the server {}", machine.version);
            Finding::new(
                "VERSIONS_DIFFER",
                Severity::Info,
                message,
                "They work together, but only the newer one has the newest features",
            )
        }));
        self.machine = Some(machine);
        let measured = remote.with_lease(false, async |gpu| Ok(self.link.measure(gpu).await?)).await;
        self.findings.extend(self.link.finding());
        measured
    }

    fn text(&self) -> String {
        let mut head = vec![format!("client    telegpu {VERSION}")];
        head.extend(self.server.iter().map(|server| {
            format!(
                "server    telegpud {} at {}, on the {} back end",
                server.version, self.address, server.backend
            )
        }));
        head.extend(self.link.line());
        head.extend(self.devices.iter().flat_map(device_lines));
        let machine =
            self.machine.as_ref().map_or(String::new(), |machine| format!("\n{}", machine_text(machine)));
        String::from_iter(head.iter().map(|line| printable(line) + "\n"))
            + &machine
            + &findings_text(&self.findings)
    }
}

fn device_lines(device: &Device) -> Vec<String> {
    let health = if device.healthy { "healthy" } else { "NOT WORKING" };
    let mut lines = vec![
        format!("{:9} {}", device.label, device.name),
        format!(
            "  state   {health}; restarts {}, leases {}, queued requests {}",
            device.restarts, device.leases, device.queued_requests
        ),
    ];
    if let (Some(memory), Some(cache), Some(streams)) = (device.memory, device.cache, device.streams) {
        let (free, total, used) =
            (Size(memory.free_bytes), Size(memory.total_bytes), Size(memory.used_bytes));
        lines.extend([
            format!("  memory  {free} free of {total}; {used} in use, tensors {}", device.tensors),
            format!(
                "  cache   plans {}, instances {}, hits {}, misses {}",
                cache.plans, cache.instances, cache.hits, cache.misses
            ),
            format!(
                "  streams {} busy of {}; loans {}, waits {}",
                streams.busy, streams.limit, streams.loans, streams.waits
            ),
        ]);
    }
    lines
}

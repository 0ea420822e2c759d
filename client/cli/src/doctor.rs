//! `telegpu doctor`.

use std::io::Write;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use telegpu_client::Connection;
use telegpu_client::diagnostics::{Device, Finding, ServerInfo, Severity};
use telegpu_graph::{Size, printable};

use crate::remote::Remote;

const PINGS: usize = 9;

#[derive(Args)]
pub struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    client_version: &'static str,
    address: String,
    round_trip_us: Option<u128>,
    server: Option<ServerInfo>,
    devices: Vec<Device>,
    findings: Vec<ReportedFinding>,
}

#[derive(Serialize)]
struct ReportedFinding {
    code: String,
    severity: &'static str,
    message: String,
    remedy: String,
}

impl From<Finding> for ReportedFinding {
    fn from(finding: Finding) -> Self {
        let severity = match finding.severity() {
            Severity::Info => "info",
            Severity::Warning | Severity::Unspecified => "warning",
            Severity::Error => "error",
        };
        Self { code: finding.code, severity, message: finding.message, remedy: finding.remedy }
    }
}

pub async fn run(remote: &Remote, arguments: Arguments) -> Result<()> {
    let mut report = Report {
        client_version: env!("CARGO_PKG_VERSION"),
        address: remote.server.clone(),
        round_trip_us: None,
        server: None,
        devices: Vec::new(),
        findings: Vec::new(),
    };
    if let Err(error) = report.examine(&remote.connection()?).await {
        let remedy =
            "Start telegpud there, or name another server with --server or TELEGPU_SERVER".to_owned();
        report.findings.push(ReportedFinding {
            code: error.reason().name().to_owned(),
            severity: "error",
            message: error.to_string(),
            remedy,
        });
    }
    if let Some(index) = remote.device.filter(|_| report.server.is_some()) {
        report.devices.retain(|device| device.index == index);
        ensure!(
            !report.devices.is_empty(),
            "the server has no device {index}; leave out --device to see those that it has"
        );
    }
    let text = if arguments.json {
        serde_json::to_string_pretty(&report)?
    } else {
        report.lines().iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n")
    };
    let printed = writeln!(std::io::stdout(), "{text}");
    ensure!(
        report.findings.iter().all(|finding| finding.severity != "error"),
        "something does not work; see the findings"
    );
    Ok(printed?)
}

impl Report {
    async fn examine(&mut self, connection: &Connection) -> telegpu_client::Result<()> {
        let mut server = connection.server_info().await?;
        self.findings.extend(server.findings.drain(..).map(Into::into));
        self.server = Some(server);
        self.devices = connection.devices().await?;
        let mut round_trips = Vec::new();
        for _ in 0..PINGS {
            let start = Instant::now();
            connection.server_info().await?;
            round_trips.push(start.elapsed().as_micros());
        }
        round_trips.sort();
        self.round_trip_us = Some(round_trips[PINGS / 2]);
        Ok(())
    }

    fn lines(&self) -> Vec<String> {
        let mut lines = vec![format!("client    telegpu {}", self.client_version)];
        if let Some(server) = &self.server {
            lines.push(format!(
                "server    telegpud {} at {}, on the {} back end",
                server.version, self.address, server.backend
            ));
            lines.extend(
                server
                    .libraries
                    .iter()
                    .map(|library| format!("library   {}: {}", library.name, library.version)),
            );
        }
        lines.extend(self.round_trip_us.map(|time| format!("link      {time} µs a round trip")));
        lines.extend(self.devices.iter().flat_map(device_lines));
        for ReportedFinding { code, severity, message, remedy } in &self.findings {
            lines.extend([String::new(), format!("{severity} {code}: {message}."), format!("  {remedy}.")]);
        }
        lines
    }
}

fn device_lines(device: &Device) -> Vec<String> {
    let names = [&device.name, &device.architecture, &device.uuid]
        .map(String::as_str)
        .into_iter()
        .filter(|name| !name.is_empty());
    let health = if device.healthy { "healthy" } else { "NOT WORKING" };
    let mut lines = vec![
        format!("{:9} {}", device.label, names.collect::<Vec<_>>().join(", ")),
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

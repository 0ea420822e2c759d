//! The doctor's examination of a server, and its report.

use std::fmt::Display;

use serde::Serialize;
use telegpu_client::diagnostics::{Device, Finding, MachineReport, ServerInfo, Severity};
use telegpu_client::{Connection, Credentials, Result};
use telegpu_graph::{Size, printable};

use super::connection::check_connection;
use super::link::{Link, round_trip_us};
use super::machine::{findings_text, machine_text};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Default, Serialize)]
pub struct Report {
    client_version: &'static str,
    address: String,
    link: Link,
    server: Option<ServerInfo>,
    machine: Option<MachineReport>,
    devices: Vec<Device>,
    findings: Vec<Finding>,
}

impl Report {
    /// Examines a server. Whatever fails becomes a finding. With `device`, the report leaves out all other devices.
    ///
    /// `measure_link` takes a lease and calls [`Link::measure`]. It is awaited only if the server works.
    pub async fn examine(
        connection: &Connection,
        credentials: &Credentials,
        device: Option<u32>,
        measure_link: impl Future<Output = Result<Link, impl Display>>,
    ) -> Self {
        let address = connection.address().to_owned();
        let mut report = Self { client_version: VERSION, address, ..Self::default() };
        match check_connection(connection, credentials).await {
            Ok(server) => report.server = Some(server),
            Err(finding) => {
                report.findings.push(finding);
                return report;
            }
        }
        // The server's counters are read first, since the measurements add to them.
        match report.ask_server(connection, device).await {
            Ok(()) => report.add_link(measure_link.await),
            Err(error) => report.add_failure(error),
        }
        report.findings.sort_by_key(|finding| std::cmp::Reverse(finding.severity));
        report
    }

    async fn ask_server(&mut self, connection: &Connection, device: Option<u32>) -> Result<()> {
        self.devices = connection.devices().await?;
        self.devices.retain(|listed| device.is_none_or(|index| listed.index == index));
        self.link.round_trip_us = Some(round_trip_us(connection).await?);
        let (machine, findings) = connection.examine().await?;
        self.findings = findings;
        if machine.version != VERSION {
            self.findings.push(Finding::new(
                "VERSIONS_DIFFER",
                Severity::Info,
                format!("the client is {VERSION} and the server {}", machine.version),
                "They work together, but only the newer one has the newest features",
            ));
        }
        self.machine = Some(machine);
        Ok(())
    }

    fn add_link(&mut self, measured: Result<Link, impl Display>) {
        match measured {
            Ok(mut link) => {
                link.round_trip_us = self.link.round_trip_us;
                self.link = link;
            }
            Err(error) => self.add_failure(error),
        }
        self.findings.extend(self.link.finding());
        if let Some(error) = self.link.failure.take() {
            self.add_failure(error);
        }
    }

    fn add_failure(&mut self, error: impl Display) {
        self.findings.push(Finding::new(
            "CALL_FAILED",
            Severity::Error,
            format!("the server answers, but a call failed: {error:#}"),
            "Mend the other findings first, or read the server's log",
        ));
    }

    pub fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    pub fn text(&self) -> String {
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
        let free = Size(memory.free_bytes);
        let total = Size(memory.total_bytes);
        let used = Size(memory.used_bytes);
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

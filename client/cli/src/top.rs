//! `telegpu top`, and ending a lease that it shows.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Subcommand;
use console::Term;
use telegpu_client::Connection;
use telegpu_client::diagnostics::{Device, Usage};
use telegpu_graph::{Size, printable};

use crate::remote::Remote;
use crate::table::table;

const FIRST_PERIOD: Duration = Duration::from_millis(250);
const PERIOD: Duration = Duration::from_secs(1);

#[derive(Subcommand)]
pub enum LeaseCommand {
    /// End a lease, by the number that `telegpu top` shows. Only an admin may end another user's
    End { number: u64 },
}

pub async fn lease(remote: &Remote, LeaseCommand::End { number }: LeaseCommand) -> Result<()> {
    remote.connection()?.end_lease(number).await?;
    eprintln!("ended lease {number}");
    Ok(())
}

struct Sample {
    taken: Instant,
    usage: Usage,
    devices: Vec<Device>,
}

impl Sample {
    async fn take(connection: &Connection, device: Option<u32>) -> telegpu_client::Result<Self> {
        let mut devices = connection.devices().await?;
        devices.retain(|listed| device.is_none_or(|index| listed.index == index));
        Ok(Self { usage: connection.usage().await?, taken: Instant::now(), devices })
    }
}

pub async fn run(remote: &Remote) -> Result<()> {
    let (connection, terminal) = (remote.connection()?, Term::stdout());
    let mut earlier = Sample::take(&connection, remote.device).await?;
    tokio::time::sleep(FIRST_PERIOD).await;
    loop {
        let lines = match Sample::take(&connection, remote.device).await {
            Ok(sample) => view(connection.address(), &std::mem::replace(&mut earlier, sample), &earlier),
            // The view comes back with the server.
            Err(error) if terminal.is_term() => vec![printable(&error.to_string())],
            Err(error) => return Err(error.into()),
        };
        if !terminal.is_term() {
            return Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?);
        }
        draw(&terminal, &lines)?;
        tokio::time::sleep(PERIOD).await;
    }
}

/// It changes no mode of the terminal, so Ctrl-C leaves nothing to restore.
fn draw(terminal: &Term, lines: &[String]) -> std::io::Result<()> {
    let (rows, columns) = terminal.size();
    let (shown, hidden) = lines.split_at(lines.len().min(usize::from(rows).saturating_sub(2).max(1)));
    let more = (!hidden.is_empty())
        .then(|| format!("… {} more lines; `telegpu top | less` shows all", hidden.len()));
    let cut =
        shown.iter().chain(&more).map(|line| console::truncate_str(line, columns.into(), "…") + "\x1b[K\n");
    terminal.write_str(&format!("\x1b[H{}\x1b[J", String::from_iter(cut)))
}

fn view(address: &str, earlier: &Sample, now: &Sample) -> Vec<String> {
    let devices = now.devices.iter().map(|device| {
        let memory = device.memory.map_or("?".to_owned(), |memory| {
            format!("{} of {}", Size(memory.used_bytes), Size(memory.total_bytes))
        });
        let state = if device.healthy { "healthy" } else { "NOT WORKING" };
        let counts = [device.leases, device.queued_requests, device.restarts].map(|count| count.to_string());
        [device.label.clone(), device.name.clone(), state.to_owned(), memory]
            .into_iter()
            .chain(counts)
            .collect()
    });
    let users = now.usage.users.iter().map(|user| {
        let before =
            earlier.usage.users.iter().find(|old| old.name == user.name).map_or(0, |old| old.device_time_ns);
        let share = Duration::from_nanos(user.device_time_ns.saturating_sub(before))
            .div_duration_f64(now.taken - earlier.taken);
        let quota = user.memory_quota_bytes.map_or(String::new(), |quota| format!(" of {}", Size(quota)));
        vec![
            user.name.clone(),
            user.weight.to_string(),
            format!("{:.0}%", 100.0 * share),
            format!("{:.1} s", user.device_time_ns as f64 / 1e9),
            format!("{}{quota}", Size(user.memory_bytes)),
            user.leases.to_string(),
            user.queued_commands.to_string(),
        ]
    });
    let leases = now.usage.leases.iter().map(|lease| {
        let device = format!("{}{}", lease.device, if lease.own_kernels { " (private)" } else { "" });
        let (tensors, queued) = (Size(lease.tensor_bytes).to_string(), lease.queued_commands.to_string());
        vec![
            lease.number.to_string(),
            lease.user.clone(),
            device,
            tensors,
            queued,
            age(lease.age_ms),
            age(lease.idle_ms),
        ]
    });
    [
        vec![printable(&format!("{address}, as {}", now.usage.caller))],
        table(["DEVICE", "NAME", "STATE", "MEMORY", "LEASES", "QUEUED", "RESTARTS"], devices),
        table(["USER", "WEIGHT", "DEVICE NOW", "IN ALL", "MEMORY", "LEASES", "QUEUED"], users),
        table(["LEASE", "USER", "DEVICE", "TENSORS", "QUEUED", "AGE", "IDLE"], leases),
    ]
    .join(&String::new())
}

fn age(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

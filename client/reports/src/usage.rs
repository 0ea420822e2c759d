//! The tables of devices, users and leases that `telegpu top` shows.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use telegpu_client::Connection;
use telegpu_client::diagnostics::{Device, LeaseUsage, Usage, UserUsage};
use telegpu_graph::{Size, printable};

use crate::table::table;

/// A server's counters at one moment.
pub struct UsageSample {
    taken: Instant,
    usage: Usage,
    devices: Vec<Device>,
}

impl UsageSample {
    /// With `device`, the sample leaves out all other devices.
    pub async fn take(connection: &Connection, device: Option<u32>) -> telegpu_client::Result<Self> {
        let mut devices = connection.devices().await?;
        devices.retain(|listed| device.is_none_or(|index| listed.index == index));
        Ok(Self { usage: connection.usage().await?, taken: Instant::now(), devices })
    }
}

/// Gives the lines to show. A user's share of the device is that between the two samples.
pub fn usage_tables(address: &str, earlier: &UsageSample, now: &UsageSample) -> Vec<String> {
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
        let share = device_share(user, earlier, now);
        let quota = user.memory_quota_bytes.map_or(String::new(), |quota| format!(" of {}", Size(quota)));
        vec![
            user.name.clone(),
            user.weight.to_string(),
            format!("{:.0}%", 100.0 * share),
            format!("{:.1} s", user.device_time_ns as f64 / 1e9),
            format!("{}{quota}", Size(user.memory_bytes)),
            Size(user.parked_bytes).to_string(),
            user.leases.to_string(),
            user.queued_commands.to_string(),
        ]
    });
    let leases = now.usage.leases.iter().map(|lease| {
        let device = format!("{}{}", lease.device, if lease.own_kernels { " (private)" } else { "" });
        let tensors = Size(lease.tensor_bytes).to_string();
        let queued = lease.queued_commands.to_string();
        vec![
            lease.number.to_string(),
            lease.user.clone(),
            device,
            tensors,
            queued,
            age(lease.age_ms),
            age(lease.idle_ms),
            state(lease).to_owned(),
            lease.host.clone(),
            lease.program.clone(),
            lease.label.clone(),
        ]
    });
    [
        vec![printable(&format!("{address}, as {}", now.usage.caller))],
        table(["DEVICE", "NAME", "STATE", "MEMORY", "LEASES", "QUEUED", "RESTARTS"], devices),
        table(["USER", "WEIGHT", "DEVICE NOW", "IN ALL", "MEMORY", "PARKED", "LEASES", "QUEUED"], users),
        table(
            [
                "LEASE", "USER", "DEVICE", "TENSORS", "QUEUED", "AGE", "IDLE", "STATE", "HOST", "PROGRAM",
                "LABEL",
            ],
            leases,
        ),
    ]
    .join(&String::new())
}

/// Gives the same as JSON.
pub fn usage_json(earlier: &UsageSample, now: &UsageSample) -> Value {
    let users = now.usage.users.iter().map(|user| {
        let mut fields = json!(user);
        fields["device_share"] = device_share(user, earlier, now).into();
        fields
    });
    json!({"caller": now.usage.caller, "devices": now.devices, "users": Vec::from_iter(users), "leases": now.usage.leases})
}

fn device_share(user: &UserUsage, earlier: &UsageSample, now: &UsageSample) -> f64 {
    let before =
        earlier.usage.users.iter().find(|old| old.name == user.name).map_or(0, |old| old.device_time_ns);
    Duration::from_nanos(user.device_time_ns.saturating_sub(before))
        .div_duration_f64(now.taken - earlier.taken)
}

fn state(lease: &LeaseUsage) -> &'static str {
    match lease {
        LeaseUsage { waits_for_memory: true, .. } => "waiting",
        LeaseUsage { saved: true, .. } => "saved",
        LeaseUsage { lapsed: true, .. } => "lapsed",
        LeaseUsage { parked_bytes: 0, .. } => "on device",
        _ if lease.parked_bytes < lease.tensor_bytes => "partly parked",
        _ => "parked",
    }
}

fn age(milliseconds: u64) -> String {
    match milliseconds / 1000 {
        seconds @ ..120 => format!("{seconds} s"),
        seconds @ ..7200 => format!("{} min", seconds / 60),
        seconds => format!("{} h", seconds / 3600),
    }
}

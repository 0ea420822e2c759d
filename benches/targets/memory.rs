//! What launches and uploads cost the server in memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use telegpu_client::diagnostics::Device;
use telegpu_client::{DType, HostTensor};

use crate::latency::resident_launch;
use crate::{Bench, median, operands, report};

const MIB: f64 = (1 << 20) as f64;
const ROUNDS: usize = 7;

pub async fn device(bench: &Bench) -> Result<Device> {
    Ok(bench.gpu.connection().devices().await?.remove(0))
}

/// The resident memory of these processes together. Pages that they share count for each.
pub fn host_mib(processes: &[u32]) -> Result<f64> {
    processes.iter().map(|&process| status_mib(process, "VmRSS:")).sum()
}

pub fn status_mib(process: u32, field: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{process}/status"))?;
    let kib = status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kib.context("the process has ended")?.parse::<f64>()? / 1024.0)
}

/// MiB on the host and on the device. The latter is the driver's own count, so that graphs and events show too.
pub async fn footprint(bench: &Bench) -> Result<(f64, f64)> {
    let device = device(bench).await?;
    let memory = device.memory.context("no report")?;
    Ok((
        host_mib(&[bench.daemon.child.id(), device.worker_pid])?,
        (memory.total_bytes - memory.free_bytes + memory.pooled_bytes) as f64 / MIB,
    ))
}

pub async fn steady(bench: &Bench) -> Result<()> {
    let (launch, start) = (resident_launch(&bench.gpu)?, device(bench).await?);
    let mut states = Vec::new();
    for launches in [100, 10_000] {
        for _ in 0..launches {
            launch().await?;
        }
        let (device, (host, on_device)) = (device(bench).await?, footprint(bench).await?);
        let instantiations =
            device.cache.unwrap_or_default().instantiations - start.cache.unwrap_or_default().instantiations;
        states.push((host, on_device, instantiations));
    }
    let (host, on_device, instantiations) =
        (states[1].0 - states[0].0, states[1].1 - states[0].1, states[1].2);
    let measured =
        format!("{instantiations} instantiations; host {host:+.2} MiB, device {on_device:+.2} MiB");
    report(
        "10,000 launches",
        measured,
        "≤ 3; under 1 MiB each",
        instantiations <= 3 && host < 1.0 && on_device < 1.0,
    );
    Ok(())
}

pub async fn upload(bench: &Bench) -> Result<()> {
    let [values, _] = operands(DType::F32, 8192)?;
    let processes = [bench.daemon.child.id(), device(bench).await?.worker_pid, std::process::id()];
    let (before, is_done) = (host_mib(&processes)?, AtomicBool::new(false));
    let address = &bench.daemon.address;
    let (peak, uploaded) = std::thread::scope(|scope| {
        let uploader = scope.spawn(|| {
            let uploaded = time_uploads(address, &values);
            is_done.store(true, Relaxed);
            uploaded
        });
        let mut peak = before;
        while !is_done.load(Relaxed) {
            peak = peak.max(host_mib(&processes)?);
            std::thread::sleep(Duration::from_millis(2));
        }
        anyhow::Ok((peak, uploader.join().expect("the upload does not panic")?))
    })?;

    report("a 256 MiB upload", format!("{uploaded:.2} GB/s"), "≥ 1.5 GB/s", uploaded >= 1.5);
    report(
        "growth of client, front and worker during that upload",
        format!("{:.0} MiB", peak - before),
        "< 128 MiB",
        peak - before < 128.0,
    );
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn time_uploads(address: &str, values: &HostTensor) -> Result<f64> {
    let (gpu, mut speeds) = (crate::connect(address, false).await?, Vec::new());
    for _ in 0..ROUNDS {
        let start = Instant::now();
        gpu.upload(values)?.ready().await?;
        speeds.push(values.bytes().len() as f64 / start.elapsed().as_secs_f64() / 1e9);
    }
    gpu.close().await?;
    Ok(median(speeds))
}

//! What distance costs, and what a server costs that nobody calls.

use std::time::Duration;

use anyhow::{Context, Result};
use telegpu_client::DType;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, sleep_until};

use crate::latency::{resident_launch, sample};
use crate::{Bench, connect, median, memory, operands, report};

const ONE_WAY: Duration = Duration::from_millis(5);
const IDLE_TIME: Duration = Duration::from_secs(4);

/// Gives an address that leads to the server, with a round trip of 10 ms.
pub async fn far_address(bench: &Bench) -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (address, server) = (listener.local_addr()?.to_string(), bench.daemon.address.clone());
    tokio::spawn(async move {
        while let (Ok((near, _)), Ok(far)) = (listener.accept().await, TcpStream::connect(&server).await) {
            let _ = (near.set_nodelay(true), far.set_nodelay(true));
            let ((from_near, to_near), (from_far, to_far)) = (near.into_split(), far.into_split());
            tokio::spawn(async { tokio::join!(delay(from_near, to_far), delay(from_far, to_near)) });
        }
    });
    Ok(address)
}

pub async fn far(bench: &Bench) -> Result<()> {
    let gpu = connect(&far_address(bench).await?, false).await?;
    let ([x, w], connection) = (operands(DType::F32, 64)?, gpu.connection());
    let w = gpu.upload(&w)?;
    let round_trip = median(sample(20, async || Ok(connection.server_info().await.map(drop)?)).await?);
    let chain = async || {
        let last = (0..98).try_fold(gpu.upload(&x)?, |x, _| gpu.gemm(&x, &w).alpha(0.2).resident())?;
        Ok(last.download().await.map(drop)?)
    };
    let time = median(sample(20, chain).await?);
    let measured = format!(
        "{:.2} round trips ({:.1} ms, against {:.1} for an empty call)",
        time / round_trip,
        time / 1e3,
        round_trip / 1e3
    );
    report("100 dependent commands over a slow link", measured, "≤ 2", time <= 2.0 * round_trip);
    Ok(())
}

async fn delay(mut source: OwnedReadHalf, mut target: OwnedWriteHalf) {
    let (wire, mut arrivals) = tokio::sync::mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
    let read = async move {
        let mut bytes = vec![0; 1 << 20];
        while let Ok(count @ 1..) = source.read(&mut bytes).await {
            drop(wire.send((Instant::now() + ONE_WAY, bytes[..count].to_vec())));
        }
    };
    let write = async {
        while let Some((due, bytes)) = arrivals.recv().await {
            sleep_until(due).await;
            drop(target.write_all(&bytes).await);
        }
    };
    tokio::join!(read, write);
}

/// With a lease open on each transport, right after work.
pub async fn idle(bench: &Bench) -> Result<()> {
    let clients = [bench.gpu.clone(), connect(&bench.daemon.address, true).await?];
    let processes = [bench.daemon.child.id(), memory::device(bench).await?.worker_pid];
    for gpu in &clients {
        let launch = resident_launch(gpu)?;
        sample(100, async || Ok(launch().await.map(drop)?)).await?;
    }
    let before = processor_time(processes)?;
    sleep(IDLE_TIME).await;
    let percent = 100.0 * processor_time(processes)?.saturating_sub(before).div_duration_f64(IDLE_TIME);
    report(
        "an idle server",
        format!("{percent:.2}% of a core, front and worker together"),
        "< 1%",
        percent < 1.0,
    );
    Ok(())
}

fn processor_time(processes: [u32; 2]) -> Result<Duration> {
    let mut nanoseconds = 0;
    for process in processes {
        for thread in std::fs::read_dir(format!("/proc/{process}/task"))? {
            let counters = std::fs::read_to_string(thread?.path().join("schedstat"))?;
            nanoseconds += counters.split(' ').next().context("no time")?.parse::<u64>()?;
        }
    }
    Ok(Duration::from_nanos(nanoseconds))
}

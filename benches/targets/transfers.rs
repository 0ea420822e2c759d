//! 1 GiB to and from the device, against bare TCP, Arrow Flight and a pinned copy.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Result, ensure};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use telegpu_client::{Client, DType, HostTensor, TensorSpec};

use crate::child::Child;
use crate::{Bench, connect, median, report};

const GIB: usize = 1 << 30;
const CONNECTIONS: usize = 4;
const ROUNDS: usize = 5;

pub async fn run(bench: &Bench) -> Result<()> {
    let (values, mut peers) = (random(GIB)?, Child::peers()?);
    let raw = speed(GIB, async || raw_tcp(values.bytes())).await?;
    let first = first_download_speed(bench, &values).await?;
    let measured = format!("{:.2}× ({first:.1} against {raw:.1} GB/s)", first / raw);
    report(
        "a first 1 GiB download, into new pages, against bare TCP",
        measured,
        "≥ 0.7×",
        first >= 0.7 * raw,
    );
    let [up, down, up_from_buffer, down_to_buffer] = speeds(&bench.gpu, &values).await?;
    for (way, ours, with_buffer) in [("up", up, up_from_buffer), ("down", down, down_to_buffer)] {
        let mut flight: f64 = 0.0;
        for batch in [256 << 10, 1 << 20, 8 << 20] {
            flight = flight.max(speed(GIB, async || peers.ask(&format!("flight_copy {way} {batch}"))).await?);
        }
        let measured = format!(
            "{:.2}× TCP, {:.2}× Flight ({ours:.1} against {raw:.1} and {flight:.1} GB/s; {with_buffer:.1} with a kept buffer)",
            ours / raw,
            ours / flight
        );
        report(
            &format!("1 GiB {way}, on 4 connections"),
            measured,
            "≥ 0.6×, ≥ 1×",
            ours >= (0.6 * raw).max(flight),
        );
    }
    let [small_up, small_down, ..] = speeds(&bench.gpu, &random(GIB / 10)?).await?;
    let measured = format!("{:.2}× the speed up, and {:.2}× down", up / small_up, down / small_down);
    report("1 GiB against a tenth of it", measured, "≥ 0.8×", (up / small_up).min(down / small_down) >= 0.8);

    let [up, down, up_from_buffer, down_to_buffer] =
        speeds(&connect(&bench.daemon.address, true).await?, &values).await?;
    for (way, ordinary, ours) in [("up", up, up_from_buffer), ("down", down, down_to_buffer)] {
        let pinned = speed(GIB, async || peers.ask(&format!("pinned_copy {way}"))).await?;
        let measured = format!(
            "{:.2}× ({ours:.1} against {pinned:.1} GB/s; {ordinary:.1} with ordinary memory)",
            ours / pinned
        );
        report(
            &format!("1 GiB {way}, with a shared buffer"),
            measured,
            "≥ 0.85× a pinned copy",
            ours >= 0.85 * pinned,
        );
    }
    Ok(())
}

/// Each round has a new client, which has no memory from an earlier download.
async fn first_download_speed(bench: &Bench, values: &HostTensor) -> Result<f64> {
    let round = async || {
        let gpu = connect(&bench.daemon.address, false).await?;
        let tensor = gpu.upload(values)?;
        tensor.ready().await?;
        let (time, returned) = seconds(tensor.download()).await?;
        ensure!(returned == *values, "the tensor came back changed");
        gpu.close().await?;
        Ok(time)
    };
    speed(values.bytes().len(), round).await
}

pub async fn upload_speed(gpu: &Client) -> Result<f64> {
    let values = random(GIB / 4)?;
    speed(GIB / 4, async || {
        seconds(async { gpu.upload(&values)?.ready().await }).await.map(|(time, ())| time)
    })
    .await
}

pub fn random(size: usize) -> Result<HostTensor> {
    let mut bytes = vec![0; size];
    SmallRng::seed_from_u64(0).fill_bytes(&mut bytes);
    Ok(HostTensor::from_bytes(TensorSpec::new(DType::I8, [size as u64])?, bytes)?)
}

/// Up and down with ordinary memory, and then with a buffer.
async fn speeds(gpu: &Client, values: &HostTensor) -> Result<[f64; 4]> {
    let (size, tensor) = (values.bytes().len(), gpu.upload(values)?);
    tensor.ready().await?;
    let up = speed(size, async || Ok(seconds(async { gpu.upload(values)?.ready().await }).await?.0)).await?;
    let download = async || {
        let (time, returned) = seconds(tensor.download()).await?;
        ensure!(returned == *values, "the tensor came back changed");
        Ok(time)
    };
    let down = speed(size, download).await?;

    let (mut buffer, mut times) = (gpu.buffer(DType::I8, values.shape()).await?, Vec::new());
    buffer.bytes_mut().copy_from_slice(values.bytes());
    let up_from_buffer = speed(size, async || Ok(seconds(gpu.upload_from(&buffer)).await?.0)).await?;
    let tensor = gpu.upload_from(&buffer).await?;
    buffer.bytes_mut().fill(0);
    for _ in 0..ROUNDS {
        let (time, filled) = seconds(async { tensor.download_into(buffer)?.await }).await?;
        buffer = filled;
        times.push(time);
    }
    ensure!(buffer.bytes() == values.bytes(), "the buffer came back changed");
    Ok([up, down, up_from_buffer, size as f64 / median(times) / 1e9])
}

async fn seconds<T>(work: impl Future<Output = telegpu_client::Result<T>>) -> Result<(f64, T)> {
    let start = Instant::now();
    let outcome = work.await?;
    Ok((start.elapsed().as_secs_f64(), outcome))
}

/// In GB/s, from rounds that each give their seconds.
async fn speed(size: usize, mut round: impl AsyncFnMut() -> Result<f64>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push(round().await?);
    }
    Ok(size as f64 / median(times) / 1e9)
}

/// The readers drop what they get.
fn raw_tcp(bytes: &[u8]) -> Result<f64> {
    let (listener, start) = (TcpListener::bind("127.0.0.1:0")?, Instant::now());
    std::thread::scope(|scope| {
        for stripe in bytes.chunks(bytes.len() / CONNECTIONS) {
            let (mut near, (mut far, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
            scope.spawn(move || near.write_all(stripe).expect("the reader reads to the end"));
            scope.spawn(move || {
                let mut chunk = vec![0; 1 << 20];
                while far.read(&mut chunk).is_ok_and(|count| count > 0) {}
            });
        }
        anyhow::Ok(())
    })?;
    Ok(start.elapsed().as_secs_f64())
}

//! One launch and its wait, against the same in this process plus a bare TCP round trip.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyhow::Result;
use telegpu_client::{Client, DType, Launch};
use telegpu_cuda::baseline::InProcess;
use telegpu_graph::Graph;

use crate::{Bench, median, operands, square_gemm};

const SIZE: u64 = 512;

const SAMPLES: usize = 10_000;

pub async fn run(bench: &mut Bench) -> Result<()> {
    let in_process =
        InProcess::new(&Graph::check(&square_gemm(DType::F32, SIZE))?, &operands(DType::F32, SIZE)?)?;
    let local = median(sample(SAMPLES, async || Ok(in_process.launch(1)?)).await?);
    let network = tcp_round_trip().await?;

    let launch = resident_launch(&bench.gpu)?;
    let mut samples = sample(SAMPLES, async || Ok(launch().await.map(drop)?)).await?;
    samples.sort_by(f64::total_cmp);
    let (remote, p99) = (samples[SAMPLES / 2], samples[SAMPLES * 99 / 100]);
    let ratio = remote / (local + network);
    let measured = format!(
        "{ratio:.2}× ({remote:.1} µs, p99 {p99:.1}, against {local:.1} in process + {network:.1} for TCP)"
    );
    bench.record("launch and wait of the 512³ f32 graph", measured, "≤ 3×", ratio <= 3.0);
    Ok(())
}

/// Makes launches of the 512³ f32 graph whose tensors all stay on the device.
pub fn resident_launch(gpu: &Client) -> Result<impl Fn() -> Launch + use<>> {
    let (graph, [a, b]) = (gpu.create_graph(&square_gemm(DType::F32, SIZE))?, operands(DType::F32, SIZE)?);
    let (a, b, c) = (gpu.upload(&a)?, gpu.upload(&b)?, gpu.upload(&b)?);
    Ok(move || graph.launch().input("a", &a).input("b", &b).output("c", &c))
}

pub async fn tcp_round_trip() -> Result<f64> {
    let mut socket = echoing_socket()?;
    Ok(median(
        sample(SAMPLES, async || {
            Ok(socket.write_all(&[7; 64]).and_then(|()| socket.read_exact(&mut [0; 64]))?)
        })
        .await?,
    ))
}

/// Microseconds, after a warm-up.
pub async fn sample(count: usize, mut once: impl AsyncFnMut() -> Result<()>) -> Result<Vec<f64>> {
    let mut samples = Vec::new();
    for _ in 0..count / 20 + count {
        let start = Instant::now();
        once().await?;
        samples.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(samples.split_off(count / 20))
}

fn echoing_socket() -> Result<TcpStream> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let near = TcpStream::connect(listener.local_addr()?)?;
    let (mut far, _) = listener.accept()?;
    near.set_nodelay(true).and(far.set_nodelay(true))?;
    std::thread::spawn(move || {
        let mut message = [0; 64];
        while far.read_exact(&mut message).and_then(|()| far.write_all(&message)).is_ok() {}
    });
    Ok(near)
}

//! One launch and its wait, against the same in this process plus a polled TCP round trip.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result};
use telegpu_client::{Client, DType, Launch};
use telegpu_cuda::baseline::InProcess;
use telegpu_graph::Graph;

use crate::lab::Lab;
use crate::transfers::upload_speed;
use crate::{Bench, backend, connect, median, operands, quantile, report, square_gemm};

pub const SIZE: u64 = 512;
const SAMPLES: usize = 10_000;
const ROUNDS: usize = 5;

pub async fn run(bench: &Bench) -> Result<()> {
    let in_process = in_process(SIZE, 1)?;
    let secure = Lab::start_with_tls(backend(), "", "user");
    let tls_client = secure.tls_client("user", false).await;
    let by_tcp = resident_launch(&bench.gpu)?;
    let by_ring = resident_launch(&connect(&bench.daemon.address, true).await?)?;
    let by_tls = resident_launch(&tls_client)?;
    // The ways take turns, so that a drift of the machine's speed reaches all alike.
    let mut samples: [Vec<f64>; 5] = Default::default();
    for _ in 0..ROUNDS {
        let count = SAMPLES / ROUNDS;
        samples[0].extend(sample(count, async || Ok(in_process.launch(1)?)).await?);
        samples[1].extend(tcp_round_trips(count).await?);
        for (launch, samples) in [&by_tcp, &by_ring, &by_tls].into_iter().zip(&mut samples[2..]) {
            samples.extend(sample(count, async || Ok(launch().await.map(drop)?)).await?);
        }
    }
    let [_, _, tcp_p99, ring_p99, _] = samples.clone().map(|samples| quantile(samples, 0.99));
    let [local, network, tcp, ring, tls] = samples.map(median);

    let measured = format!("{:.2}× ({ring:.1} against {local:.1} µs; p99 {ring_p99:.1})", ring / local);
    report(
        "launch and wait on the same host, against a local one",
        measured,
        "≤ 1.35×",
        ring <= 1.35 * local,
    );
    let floor = local + network;
    let measured = format!("{:.2}× ({tcp:.1} against {local:.1} + {network:.1} µs)", tcp / floor);
    let what = "launch and wait over TCP, against a local one plus a polled round trip";
    report(what, measured, "≤ 1.4×", tcp <= 1.4 * floor);
    let measured = format!("{:.2}× ({tcp_p99:.1} µs)", tcp_p99 / floor);
    report("its 99th percentile, against that sum", measured, "≤ 2×", tcp_p99 <= 2.0 * floor);
    let speed = upload_speed(&tls_client).await?;
    let measured = format!("{:.2}× ({tls:.1} µs; uploads run at {speed:.1} GB/s)", tls / tcp);
    report("launch and wait with TLS and a token, against plain TCP", measured, "≤ 1.25×", tls <= 1.25 * tcp);
    Ok(())
}

/// Launches that go round more and more cached graphs.
pub async fn cached(bench: &Bench) -> Result<()> {
    let [a, b] = operands(DType::F32, 64)?;
    let gpu = &bench.gpu;
    let [a, b, c] = [gpu.upload(&a)?, gpu.upload(&b)?, gpu.upload(&b)?];
    let mut times = Vec::new();
    for count in [100, 1000] {
        let graphs: Vec<_> =
            (0..count).map(|_| gpu.build_graph(&square_gemm(DType::F32, 64))).collect::<Result<_, _>>()?;
        let mut next =
            graphs.iter().cycle().map(|graph| graph.launch().input("a", &a).input("b", &b).output("c", &c));
        times.push(median(
            sample(SAMPLES, async || Ok(next.next().context("no graph")?.await.map(drop)?)).await?,
        ));
    }
    let measured = format!("{:.2}× ({:.1} against {:.1} µs)", times[1] / times[0], times[1], times[0]);
    report(
        "a launch among 1,000 cached graphs against 100",
        measured,
        "≤ 1.25×",
        times[1] <= 1.25 * times[0],
    );
    Ok(())
}

/// A square f32 GEMM as a CUDA graph of this process.
pub fn in_process(size: u64, streams: usize) -> Result<InProcess> {
    let graph = Graph::check(&square_gemm(DType::F32, size))?;
    Ok(InProcess::new(&graph, &operands(DType::F32, size)?, streams)?)
}

/// Makes launches of the 512³ f32 graph whose tensors all stay on the device.
pub fn resident_launch(gpu: &Client) -> Result<impl Fn() -> Launch + use<>> {
    let graph = gpu.build_graph(&square_gemm(DType::F32, SIZE))?;
    let [a, b] = operands(DType::F32, SIZE)?;
    let [a, b, c] = [gpu.upload(&a)?, gpu.upload(&b)?, gpu.upload(&b)?];
    Ok(move || graph.launch().input("a", &a).input("b", &b).output("c", &c))
}

/// Times 64 bytes to another thread and back. Both ends poll, as telegpu's do.
pub async fn tcp_round_trips(count: usize) -> Result<Vec<f64>> {
    let mut socket = echoing_socket()?;
    sample(count, async || {
        Ok(socket.write_all(&[7; 64]).and_then(|()| poll_message(&mut socket).map(drop))?)
    })
    .await
}

fn poll_message(socket: &mut TcpStream) -> io::Result<[u8; 64]> {
    let mut message = [0; 64];
    loop {
        // A message this short arrives whole.
        match socket.read_exact(&mut message) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            outcome => return outcome.map(|()| message),
        }
    }
}

/// Gives the times in microseconds, after a warm-up.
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
    for socket in [&near, &far] {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    std::thread::spawn(
        move || while poll_message(&mut far).and_then(|message| far.write_all(&message)).is_ok() {},
    );
    Ok(near)
}

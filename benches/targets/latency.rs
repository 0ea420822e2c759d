//! One launch and its wait, against the same in this process plus a bare TCP round trip.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result};
use telegpu_client::{Client, DType, Launch};
use telegpu_cuda::baseline::InProcess;
use telegpu_graph::Graph;

use crate::lab::Lab;
use crate::transfers::upload_speed;
use crate::{Bench, backend, connect, median, operands, report, square_gemm};

const SIZE: u64 = 512;

const SAMPLES: usize = 10_000;

pub async fn run(bench: &Bench) -> Result<()> {
    let in_process = in_process()?;
    let local = median(sample(SAMPLES, async || Ok(in_process.launch(1)?)).await?);
    let network = tcp_round_trip().await?;
    let secure = Lab::start_with_tls(backend(), "", "user");
    let clients = [
        bench.gpu.clone(),
        connect(&bench.daemon.address, true).await?,
        secure.tls_client("user", false).await,
    ];
    let [(plain, p99), (shared, shared_p99), (tls, _)] = {
        let mut figures = [(0.0, 0.0); 3];
        for (gpu, figures) in clients.iter().zip(&mut figures) {
            let launch = resident_launch(gpu)?;
            let mut samples = sample(SAMPLES, async || Ok(launch().await.map(drop)?)).await?;
            samples.sort_by(f64::total_cmp);
            *figures = (samples[SAMPLES / 2], samples[SAMPLES * 99 / 100]);
        }
        figures
    };
    let [ratio, tail] = [plain, p99].map(|time| time / (local + network));
    let measured = format!(
        "{ratio:.2}×, p99 {tail:.2}× ({plain:.1} and {p99:.1} µs, against {local:.1} in process + {network:.1} for TCP)"
    );
    report(
        "launch and wait of the 512³ f32 graph",
        measured,
        "≤ 1.5×, p99 ≤ 3×",
        ratio <= 1.5 && tail <= 3.0,
    );
    let measured = format!("{:.2}× ({shared:.1} µs, p99 {shared_p99:.1})", shared / local);
    report("the same through shared memory", measured, "≤ 2× in process", shared <= 2.0 * local);
    let speed = upload_speed(&clients[2]).await?;
    let measured = format!("{:.2}× ({tls:.1} µs); uploads run at {speed:.1} GB/s", tls / plain);
    report("the same with TLS and a token", measured, "≤ 1.25× plain", tls <= 1.25 * plain);
    Ok(())
}

/// Launches that go round more and more cached graphs.
pub async fn cached(bench: &Bench) -> Result<()> {
    let [a, b] = operands(DType::F32, 64)?;
    let (gpu, mut times) = (&bench.gpu, Vec::new());
    let (a, b, c) = (gpu.upload(&a)?, gpu.upload(&b)?, gpu.upload(&b)?);
    for count in [100, 1000] {
        let graphs: Vec<_> =
            (0..count).map(|_| gpu.create_graph(&square_gemm(DType::F32, 64))).collect::<Result<_, _>>()?;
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

pub fn in_process() -> Result<InProcess> {
    Ok(InProcess::new(&Graph::check(&square_gemm(DType::F32, SIZE))?, &operands(DType::F32, SIZE)?)?)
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

//! `telegpud demo` starts a server, runs a GEMM graph through the client, and checks the result.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use telegpu_client::{Credentials, DType, GraphBuilder, HostTensor, Options};

use crate::config::Config;
use crate::server::Server;

const SIZE: u64 = 512;
const LAUNCHES: u32 = 30;
const ERROR_LIMIT: f64 = 1e-6;

pub async fn run(config: Config) -> Result<()> {
    let server = Server::start((Ipv4Addr::LOCALHOST, 0).into(), Default::default(), config).await?;
    let outcome = multiply(server.address).await;
    server.stop().await;
    outcome
}

async fn multiply(address: SocketAddr) -> Result<()> {
    let mut random = StdRng::seed_from_u64(SIZE);
    let mut matrix = || {
        HostTensor::new(
            [SIZE, SIZE],
            Vec::from_iter((0..SIZE * SIZE).map(|_| random.random_range(-1.0..1.0_f32))),
        )
    };
    let a = matrix()?;
    let b = matrix()?;

    let gpu = Options::default().credentials(Credentials::default()).connect(address.to_string()).await?;
    let builder = GraphBuilder::default();
    let operands = ["a", "b"].map(|name| builder.input(name, DType::F32, [SIZE, SIZE]));
    builder.op("Gemm", operands).output("c");
    let graph = gpu.build_graph(&builder)?;
    let resident_a = gpu.upload(&a)?;
    let resident_b = gpu.upload(&b)?;
    // The output starts as zeros, so that a launch that wrote nothing could not pass.
    let c = gpu.upload(&HostTensor::new([SIZE, SIZE], vec![0_f32; (SIZE * SIZE) as usize])?)?;
    let launch = || graph.launch().input("a", &resident_a).input("b", &resident_b).output("c", &c);

    // The first launch captures the graph, so it is left out of the timing.
    launch().await?;
    let start = Instant::now();
    let mut device_time = Duration::ZERO;
    for _ in 0..LAUNCHES {
        device_time += launch().await?.run.device_time;
    }
    let at_client = start.elapsed() / LAUNCHES;
    let on_device = device_time / LAUNCHES;

    let error =
        relative_error(&c.download().await?.to_f64_vec(), &exact_product(&a.to_f64_vec(), &b.to_f64_vec()));
    gpu.clone().close().await?;
    let gigaflops = |time: Duration| 2.0 * (SIZE as f64).powi(3) / time.as_secs_f64() / 1e9;
    let mut out = std::io::stdout();
    writeln!(out, "device:          {}, {}", gpu.device(), gpu.device_name())?;
    writeln!(
        out,
        "work:            {SIZE}×{SIZE}×{SIZE} f32 GEMM, captured once, launched {LAUNCHES} times"
    )?;
    writeln!(out, "time per launch: {at_client:.1?} at the client, {on_device:.1?} on the device")?;
    writeln!(
        out,
        "GFLOP/s:         {:.1} at the client, {:.1} on the device",
        gigaflops(at_client),
        gigaflops(on_device)
    )?;
    writeln!(out, "error:           {error:.2e} (relative L2, against f64; the limit is {ERROR_LIMIT:e})")?;
    judge(error)
}

pub fn judge(error: f64) -> Result<()> {
    ensure!(error <= ERROR_LIMIT, "the result is wrong: its error is {error:e}, above {ERROR_LIMIT:e}");
    Ok(())
}

fn exact_product(a: &[f64], b: &[f64]) -> Vec<f64> {
    let size = SIZE as usize;
    let mut product = vec![0.0; size * size];
    for (a_row, sums) in a.chunks(size).zip(product.chunks_mut(size)) {
        for (factor, b_row) in a_row.iter().zip(b.chunks(size)) {
            sums.iter_mut().zip(b_row).for_each(|(sum, value)| *sum += factor * value);
        }
    }
    product
}

pub fn relative_error(result: &[f64], exact: &[f64]) -> f64 {
    let squared_error: f64 = result.iter().zip(exact).map(|(result, exact)| (result - exact).powi(2)).sum();
    (squared_error / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt()
}

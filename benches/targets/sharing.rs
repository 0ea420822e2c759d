//! What users cost one another. With `--cpu` it runs on the CPU back end, with small shapes.

use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::BoxFuture;
use futures_util::future::try_join_all;
use futures_util::{FutureExt, TryFutureExt};
use telegpu_client::{Client, DType, GraphBuilder, HostTensor, Tensor};

use crate::lab::Lab;
use crate::{backend, operands, process, report};

const PERIOD: Duration = Duration::from_secs(2);

/// One lease's GEMM, which overwrites its own result.
struct Job {
    gpu: Client,
    operands: [Tensor; 3],
}

impl Job {
    async fn new(lab: &Lab, user: &str, values: &[HostTensor; 2]) -> Result<Self> {
        let gpu = lab.options(user).same_host(false).connect(&lab.daemon.address).await?;
        let (a, b) = (gpu.upload(&values[0])?, gpu.upload(&values[1])?);
        let job = Self { operands: [gpu.gemm(&a, &b).resident()?, a, b], gpu };
        for _ in 0..3 {
            job.submit()?.await?;
        }
        Ok(job)
    }

    fn submit(&self) -> Result<telegpu_client::Pending<telegpu_client::RunReport>> {
        let [c, a, b] = &self.operands;
        Ok(self.gpu.gemm(a, b).write_to(c)?)
    }

    /// Keeps `depth` queued until `end`, and gives when each was sent and answered before then.
    async fn keep_busy(&self, depth: usize, end: Instant) -> Result<Vec<[Instant; 2]>> {
        let (mut queue, mut done) = (std::collections::VecDeque::new(), Vec::new());
        loop {
            while queue.len() < depth && Instant::now() < end {
                queue.push_back((Instant::now(), self.submit()?));
            }
            let Some((sent, pending)) = queue.pop_front() else { return Ok(done) };
            pending.await?;
            done.extend(Some([sent, Instant::now()]).filter(|[_, answered]| *answered < end));
        }
    }
}

/// GEMMs a second.
async fn rate(jobs: &[Job], depth: usize) -> Result<f64> {
    let end = Instant::now() + PERIOD;
    let done = try_join_all(jobs.iter().map(|job| job.keep_busy(depth, end))).await?;
    Ok(done.iter().map(Vec::len).sum::<usize>() as f64 / PERIOD.as_secs_f64())
}

pub async fn fairness() -> Result<()> {
    let [large, medium, small] = if backend() == "cpu" { [256, 192, 16] } else { [4096, 1536, 256] };
    let (lab, values) = (Lab::start(backend(), "", &["flood", "other"]), operands(DType::BF16, large)?);
    let flood = try_join_all((0..10).map(|_| Job::new(&lab, "flood", &values))).await?;
    let other = [Job::new(&lab, "other", &operands(DType::F32, medium)?).await?];
    let alone = [rate(&flood, 80).await?, rate(&other, 8).await?];
    let billed =
        async || anyhow::Ok(lab.connection("other").usage().await?.users[1].device_time_ns as f64 / 1e9);
    let before = billed().await?;
    let together = tokio::try_join!(rate(&flood, 80), rate(&other, 8))?;
    let shares = [together.0 / alone[0], together.1 / alone[1]];
    let measured = format!(
        "{:.1}% of {:.0} a second for {large}³ bf16 with 800 queued on ten leases; {:.1}% of {:.0} for {medium}³ f32 with 8, billed {:.2} s of {PERIOD:?}",
        100.0 * shares[0],
        alone[0],
        100.0 * shares[1],
        alone[1],
        billed().await? - before
    );
    report(
        "the rates of two users of equal weight, against each alone",
        measured,
        "≥ 45% each",
        shares.iter().all(|&share| share >= 0.45),
    );

    let same_type = [Job::new(&lab, "other", &operands(DType::BF16, large * 3 / 4)?).await?];
    let alone = [alone[0], rate(&same_type, 8).await?];
    let together = tokio::try_join!(rate(&flood, 80), rate(&same_type, 8))?;
    let shares = [together.0 / alone[0], together.1 / alone[1]];
    let measured = format!("{:.1}% and {:.1}%", 100.0 * shares[0], 100.0 * shares[1]);
    let what = format!("those rates, with {}³ bf16 for the second user", large * 3 / 4);
    report(&what, measured, "≥ 45% each", shares.iter().all(|&share| share >= 0.45));

    let caller = Job::new(&lab, "other", &operands(DType::F32, small)?).await?;
    let alone = rate(&flood[..1], 800).await?;
    let (beside, calls) =
        tokio::try_join!(rate(&flood[..1], 800), caller.keep_busy(1, Instant::now() + PERIOD))?;
    let mut waits =
        Vec::from_iter(calls.iter().map(|[sent, answered]| (*answered - *sent).as_secs_f64() * 1e6));
    waits.sort_by(f64::total_cmp);
    let (median, p99, gemm) = (waits[waits.len() / 2], waits[waits.len() * 99 / 100], 1e6 / alone);
    let measured = format!(
        "p99 {:.1} GEMMs ({p99:.0} µs, median {median:.0}, against {gemm:.0}); the flood keeps {:.1}%",
        p99 / gemm,
        100.0 * beside / alone
    );
    report(
        &format!("a {small}³ f32 call beside the first user's flood"),
        measured,
        "≤ 5; ≥ 90%",
        p99 <= 5.0 * gemm && beside >= 0.9 * alone,
    );
    Ok(())
}

/// One user calls without a pause, while another builds a large graph and launches it for the first time.
pub async fn bystander() -> Result<()> {
    const NODES: usize = 20_000;
    let lab = Lab::start(backend(), "", &["builder", "caller"]);
    let values = operands(DType::F32, 64)?;
    let caller = Job::new(&lab, "caller", &values).await?;
    // The other user's client has a thread of its own, since it takes milliseconds to decode an inspection.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let runtime = Box::leak(Box::new(runtime));
    let options = lab.options("builder").same_host(false);
    let address = lab.daemon.address.clone();
    let gpu = runtime.spawn(async move { options.connect(address).await }).await??;
    let builder = GraphBuilder::default();
    let weight = builder.bound("weight", &gpu.upload(&values[0])?);
    // The products keep the chain from fusing into a few kernels.
    let first = weight.matmul(weight).named("first").tanh();
    (1..NODES / 2).fold(first, |x, _| x.matmul(weight).tanh()).output("y");
    let graph = gpu.build_graph(&builder)?;

    let worst_call_during = async |what: &str, work: BoxFuture<'static, Result<()>>| {
        let start = Instant::now();
        let work = runtime.spawn(work);
        let mut worst = Duration::ZERO;
        while !work.is_finished() {
            let sent = Instant::now();
            caller.submit()?.await?;
            worst = worst.max(sent.elapsed());
        }
        work.await??;
        report(
            &format!("a bystander's worst call while another user {what} 20,000 nodes"),
            format!("{worst:.1?} (that takes {:.0?})", start.elapsed()),
            "≤ 10 ms",
            worst <= Duration::from_millis(10),
        );
        anyhow::Ok(())
    };
    let launch = graph.launch().into_future().map_ok(drop).err_into();
    worst_call_during("first launches", launch.boxed()).await?;
    let inspection = graph.inspect().into_future().map_ok(drop).err_into();
    worst_call_during("inspects", inspection.boxed()).await?;
    let edit = graph.edit().set("first", "tf32", true).into_future().map_ok(drop).err_into();
    worst_call_during("edits", edit.boxed()).await?;
    // Nothing answers a free, so this leaves time for it.
    let freeing = async move {
        drop(graph);
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok(())
    };
    worst_call_during("frees", freeing.boxed()).await
}

pub async fn recovery() -> Result<()> {
    let (lab, values) = (Lab::start(backend(), "", &["user --own-kernels"]), operands(DType::F32, 64)?);
    let (connection, mut times) = (lab.connection("user"), Vec::new());
    let device = async || anyhow::Ok(connection.devices().await?.remove(0));
    for _ in 0..3 {
        let (old, start) = (device().await?, Instant::now());
        process::signal(old.worker_pid, rustix::process::Signal::KILL);
        while device().await?.restarts == old.restarts {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        lab.client("user").await.gemm(&values[0], &values[1]).await?;
        times.push(start.elapsed());
    }
    let free = async || anyhow::Ok(device().await?.memory.unwrap_or_default().free_bytes as f64);
    let held = async || anyhow::Ok(connection.usage().await?.users[0].memory_bytes as f64);
    let (before, _private) = (
        (free().await?, held().await?),
        lab.options("user").own_kernels(true).connect(&lab.daemon.address).await?,
    );
    let [taken, charged] =
        [before.0 - free().await?, held().await? - before.1].map(|bytes| bytes / f64::from(1 << 20));
    println!("     a private worker: it takes {taken:.0} MiB of the device, and counts as {charged:.0}");
    report(
        "a killed worker serves again",
        format!("{times:.2?}"),
        "≤ 3 s",
        times.iter().all(|time| time.as_secs_f64() <= 3.0),
    );
    Ok(())
}

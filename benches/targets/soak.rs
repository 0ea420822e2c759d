//! 1,000 connections at twice the device's capacity. `SOAK_SECONDS` changes its 5 minutes.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use telegpu_client::{DType, GraphBuilder, HostTensor, Reason};
use telegpu_proto::error_from_status;
use telegpu_proto::v1::graph_service_client::GraphServiceClient;
use telegpu_proto::v1::lease_service_client::LeaseServiceClient;
use telegpu_proto::v1::operand::Source;
use telegpu_proto::v1::{CreateGraphRequest, LaunchGraphRequest, OpenLeaseRequest, Operand};
use tokio::time::{Instant, sleep, sleep_until};

use crate::lab::Lab;
use crate::memory::host_mib;
use crate::process::Channel;
use crate::{backend, report};

const USERS: [&str; 4] = ["a", "b", "c", "d"];
const CONNECTIONS: usize = 1000;

#[derive(Default)]
struct Counts {
    right: AtomicU64,
    shed: AtomicU64,
    wrong: AtomicU64,
    failed: AtomicU64,
}

#[derive(Clone)]
struct Caller {
    channel: Channel,
    lease_id: String,
    size: u64,
    counts: Arc<Counts>,
}

impl Caller {
    /// The graph squares a matrix full of `x`, so every element is `size·x²`.
    async fn call(self, number: u64) -> Result<()> {
        let x = (number % 61) as f32;
        let input = Operand { source: Some(Source::InlineTensor((&HostTensor::new([], [x])?).into())) };
        let request = LaunchGraphRequest { lease_id: self.lease_id, handle: 1, ..Default::default() }
            .with_input("x", input);
        let count = match GraphServiceClient::new(self.channel).launch_graph(request).await {
            Ok(reply) => {
                let largest =
                    HostTensor::try_from(reply.into_inner().outputs.remove("y").context("no output")?)?;
                if largest.iter_f64().all(|value| value == f64::from(x * x) * self.size as f64) {
                    &self.counts.right
                } else {
                    &self.counts.wrong
                }
            }
            Err(status)
                if error_from_status(&status).is_some_and(|error| error.reason() == Reason::QueueFull) =>
            {
                &self.counts.shed
            }
            Err(_) => &self.counts.failed,
        };
        count.fetch_add(1, Relaxed);
        Ok(())
    }
}

#[tokio::main]
pub async fn run() -> Result<()> {
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files, maximum: files },
    )?;
    let length =
        Duration::from_secs(std::env::var("SOAK_SECONDS").map_or(Ok(300), |seconds| seconds.parse())?);
    let (lab, size) =
        (Lab::start(backend(), "--lease-ttl 1d", &USERS), if backend() == "cpu" { 256 } else { 2048 });
    let (builder, counts, mut callers) = (GraphBuilder::default(), Arc::<Counts>::default(), Vec::new());
    let shape = builder.constant(HostTensor::new([2], [size as i64; 2])?);
    let full = builder.op("Expand", [builder.input("x", DType::F32, [] as [u64; 0]), shape]);
    full.matmul(full).reduce_max(&[1]).reduce_max(&[0]).output("y");
    for user in USERS {
        let lease_id = LeaseServiceClient::new(lab.channel(user))
            .open_lease(OpenLeaseRequest::default())
            .await?
            .into_inner()
            .lease_id;
        let graph = CreateGraphRequest {
            lease_id: lease_id.clone(),
            handle: 1,
            graph: Some((&builder.definition()).into()),
            ..Default::default()
        };
        GraphServiceClient::new(lab.channel(user)).create_graph(graph).await?;
        callers.push(Vec::from_iter((0..CONNECTIONS / USERS.len()).map(|_| Caller {
            channel: lab.channel(user),
            lease_id: lease_id.clone(),
            size,
            counts: counts.clone(),
        })));
    }
    let callers = Vec::from_iter(
        (0..CONNECTIONS).map(|number| callers[number % USERS.len()][number / USERS.len()].clone()),
    );
    let round = async || {
        try_join_all(callers.iter().zip(0..).map(|(caller, number)| caller.clone().call(number))).await
    };
    let start = round().await.map(|_| Instant::now())?;
    round().await.and(round().await)?;
    let capacity = 2.0 * CONNECTIONS as f64 / start.elapsed().as_secs_f64();

    let (start, warm_up) = (Instant::now(), counts.right.load(Relaxed));
    let due = (2.0 * capacity * length.as_secs_f64()) as u64;
    let sender = tokio::spawn(async move {
        for number in 0..due {
            sleep_until(start + length.mul_f64(number as f64 / due as f64)).await;
            tokio::spawn(callers[number as usize % CONNECTIONS].clone().call(number));
        }
        callers
    });
    let mut footprints = Vec::new();
    for part in [0.5, 1.0] {
        sleep_until(start + length.mul_f64(part)).await;
        let device = lab.connection(USERS[0]).devices().await?.remove(0);
        footprints.push([
            host_mib(&[lab.daemon.child.id(), device.worker_pid])?,
            device.memory.unwrap_or_default().used_bytes as f64 / f64::from(1 << 20),
        ]);
    }
    let (_connections, offered) = (sender.await?, due as f64 / start.elapsed().as_secs_f64());
    let totals =
        || [&counts.right, &counts.shed, &counts.wrong, &counts.failed].map(|count| count.load(Relaxed));
    while totals().iter().sum::<u64>() < due + warm_up && start.elapsed() < length + Duration::from_secs(60) {
        sleep(Duration::from_millis(50)).await;
    }
    let ([right, shed, wrong, failed], [half, end]) = (totals(), [footprints[0], footprints[1]]);
    let unanswered = due + warm_up - totals().iter().sum::<u64>();
    let measured = format!(
        "{offered:.0} calls a second against a capacity of {capacity:.0}: {right} right, {shed} shed, {wrong} wrong, {failed} failed, {unanswered} unanswered; \
         from half time to the end, host {:.0} to {:.0} MiB, device {:.0} to {:.0}",
        half[0], end[0], half[1], end[1]
    );
    let is_flat = (0..2).all(|place| end[place] <= 1.05 * half[place] + 1.0);
    report(
        &format!("{CONNECTIONS} connections for {length:?}"),
        measured,
        "none wrong; memory within 5%",
        wrong + failed + unanswered == 0 && shed > 0 && is_flat,
    );
    Ok(())
}

//! Taking turns on a device. The shares themselves are measured by the benchmark.

use prost::Message;
use telegpu_client::DType::F32;
use telegpu_client::{GraphBuilder, Reason};
use telegpu_proto::v1::LaunchGraphRequest;
use telegpu_proto::v1::command::Kind;
use telegpu_proto::v1::graph_service_client::GraphServiceClient;
use tonic::Code;

use super::checked_gemm;
use crate::support::lab::Lab;
use crate::support::raw::{self, ADDER, RawLease};
use crate::support::{
    Backend, adder, assert_refused, counting, eventually, filled, on_both_backends, scalar,
};

on_both_backends!(
    a_bystander_goes_on_beside_a_million_repeats,
    work_past_its_deadline_never_reaches_the_device
);

async fn a_bystander_goes_on_beside_a_million_repeats(backend: Backend) {
    let lab = Lab::start(backend.name(), "", &["hog", "bystander"]);
    let (hog, bystander) = (lab.client("hog").await, lab.client("bystander").await);
    let kept = bystander.upload(&counting(1000, 5)).unwrap();
    // Minutes of work on either back end.
    let x = hog.upload(&counting(if backend == Backend::Cpu { 1 << 16 } else { 1 << 26 }, 0)).unwrap();
    let graph = hog.build_graph(&adder()).unwrap();
    let launch = graph
        .launch()
        .input("x", &x)
        .input("step", scalar(1.0))
        .output("sum", &x)
        .repeat(1_000_000)
        .submit()
        .unwrap();
    lab.wait_for_usage("hog", "the launch runs", |usage| usage.device_time_ns > 20_000_000).await;
    for seed in 0..200 {
        checked_gemm(&bystander, seed).await.unwrap();
    }
    assert_eq!(kept.download().await.unwrap(), counting(1000, 5));
    assert_eq!(lab.usage("hog").await.queued_commands, 1, "the bystander waited for its end");
    launch.cancel();
    assert_refused(launch.await, Reason::Cancelled, "cancelled");
    assert_eq!(lab.device("hog").await.restarts, 0);
}

async fn work_past_its_deadline_never_reaches_the_device(backend: Backend) {
    let lab = Lab::start(backend.name(), "", &["alice"]);
    let lease = RawLease::open_on(lab.channel("alice")).await;
    let mut stream = lease.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    // The launch has to wait for this upload, which comes only after its deadline.
    let upload = stream.send(raw::begin_upload(1, 1));
    lab.wait_for_usage("alice", "the upload has begun", |usage| usage.memory_bytes == 4).await;
    let before = lab.device("alice").await.cache.unwrap();
    let Kind::LaunchGraph(launch) = raw::add_one(1, 2, 1) else { unreachable!() };
    let request = LaunchGraphRequest { lease_id: lease.id.clone(), ..launch };
    let headers = vec![
        ("authorization", format!("Bearer {}", lab.tokens["alice"])),
        ("grpc-timeout", "200m".to_owned()),
    ];
    let late = raw::call_by_hand(
        lab.daemon.address.clone(),
        "GraphService/LaunchGraph",
        headers,
        request.encoded_len(),
        request.encode_to_vec(),
    )
    .await;
    assert_eq!(
        (late.code(), raw::explained(&late).reason()),
        (Code::DeadlineExceeded, Reason::DeadlineExceeded)
    );

    lease.upload(upload, 0, 4).chunk(0, &7_f32.to_le_bytes()).finish().await.unwrap();
    assert_refused(lease.read(2).await, Reason::Cancelled, "cancelled");
    assert_eq!(lab.device("alice").await.cache.unwrap(), before);
    GraphServiceClient::new(lease.channel.clone()).launch_graph(request).await.unwrap();
    assert_eq!(lease.read(2).await.unwrap().to_f64_vec(), [8.0]);
}

#[tokio::test]
async fn a_long_run_leaves_streams_slots_and_the_worker_to_others() {
    let lab = Lab::start(
        "cpu",
        "--streams 3 --arena 2MiB --max-operation-time 1h",
        &["hog --memory 40MiB", "bystander"],
    );
    let (hog, bystander, builder) =
        (lab.client("hog").await, lab.client("bystander").await, GraphBuilder::default());
    let x = builder.bound("x", &hog.upload(&filled(F32, &[768, 768], 0.0)).unwrap());
    // A quarter of an hour or so, in one run.
    (0..20_000).fold(x, |product, _| product.matmul(x)).output("y");
    let graph = hog.build_graph(&builder).unwrap();
    let result = graph.launch().resident().unwrap().remove("y").unwrap();
    let reads = Vec::from_iter(
        (0..8).map(|_| result.clone()).map(|result| tokio::spawn(async move { result.download().await })),
    );
    eventually("it runs", async || lab.device("hog").await.cache.is_some_and(|cache| cache.replays > 3))
        .await;

    let too_much = lab.client("hog").await.upload(&counting(39 << 18, 0)).unwrap();
    assert_refused(too_much.ready().await, Reason::QuotaExceeded, "quota");
    checked_gemm(&bystander, 1).await.unwrap();
    assert!(reads.iter().all(|read| !read.is_finished()));
}

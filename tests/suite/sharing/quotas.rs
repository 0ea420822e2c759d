//! What one user may hold.

use std::time::Duration;

use futures_util::FutureExt;
use telegpu_client::DType::F32;
use telegpu_client::{Client, GraphBuilder, Reason, Result, Tensor};
use telegpu_proto::v1::CreateTensorRequest;

use super::checked_gemm;
use crate::support::lab::Lab;
use crate::support::raw::{self, ADDER, RawLease, checked};
use crate::support::{
    Backend, adder, assert_refused, counting, eventually, filled, on_both_backends, scalar,
};

on_both_backends!(a_quota_counts_tensors_results_and_plans_and_spares_the_others);

const MIB: u64 = 1 << 20;

async fn hold(gpu: &Client, mebibytes: u64) -> Result<Tensor> {
    let tensor = gpu.upload(&counting(mebibytes * MIB / 4, 0))?;
    tensor.ready().await.map(|()| tensor)
}

/// Runs a graph whose plan keeps that much scratch, and keeps the graph.
async fn cache_a_plan(gpu: &Client, mebibytes: u64) -> Result<telegpu_client::Graph> {
    let builder = GraphBuilder::default();
    (builder.input("column", F32, [256 * mebibytes, 1]) + builder.input("row", F32, [1024]))
        .reduce_sum(&[1])
        .output("y");
    builder.no_fuse(true);
    let graph = gpu.build_graph(&builder)?;
    let outputs = graph
        .launch()
        .input("column", filled(F32, &[256 * mebibytes, 1], 1.0))
        .input("row", filled(F32, &[1024], 2.0))
        .await?;
    assert!(outputs.get("y")?.iter_f64().all(|sum| sum == 3072.0));
    Ok(graph)
}

async fn a_quota_counts_tensors_results_and_plans_and_spares_the_others(backend: Backend) {
    let lab = Lab::start(backend.name(), "", &["alice --memory 10MiB", "bob"]);
    let (alice, again, bob) = (lab.client("alice").await, lab.client("alice").await, lab.client("bob").await);
    let (_his_plan, _his) = (cache_a_plan(&bob, 4).await.unwrap(), hold(&bob, 30).await.unwrap());
    let (his, first) = (lab.usage("bob").await.memory_bytes, hold(&alice, 6).await.unwrap());
    assert_refused(
        hold(&alice, 11).await,
        Reason::QuotaExceeded,
        "needs 11.0 MiB, and your quota is 10.0 MiB",
    );
    assert_refused(
        hold(&again, 5).await,
        Reason::QuotaExceeded,
        "you hold 6.0 MiB of your quota of 10.0 MiB",
    );
    let wide = again.gemm(filled(F32, &[1280, 1], 1.0), filled(F32, &[1, 1024], 1.0)).await;
    assert_refused(wide, Reason::QuotaExceeded, "computing a 1280×1024 f32 result");
    assert_refused(cache_a_plan(&again, 5).await.map(drop), Reason::QuotaExceeded, "you hold 6.0 MiB");

    let _her_plan = cache_a_plan(&again, 3).await.unwrap();
    assert!((9 * MIB..=10 * MIB).contains(&lab.usage("alice").await.memory_bytes));
    drop(hold(&alice, 4).await.unwrap());
    // Queued at once, these fit only one after another.
    drop(first);
    let graph = alice.build_graph(&adder()).unwrap();
    let queued = Vec::from_iter(
        (0..10)
            .map(|_| alice.upload(&counting(MIB, 0)).unwrap())
            .map(|tensor| graph.launch().input("x", &tensor).input("step", scalar(1.0)).submit().unwrap()),
    );
    futures_util::future::try_join_all(queued).await.unwrap();
    assert_eq!(lab.usage("bob").await.memory_bytes, his, "her shortage cost him his plan");
}

#[tokio::test]
async fn placement_and_quotas_span_eight_devices() {
    let lab = Lab::start("cpu", "--devices 0-7 --device-memory 8MiB", &["alice --memory 18MiB", "bob"]);
    let mut held = Vec::new();
    for device in 0..8 {
        let gpu = lab.client("alice").await;
        assert_eq!(gpu.device(), format!("cpu:{device}"));
        held.push((hold(&gpu, 2).await.unwrap(), gpu));
    }
    // Eight workers race for the 2 MiB that are left.
    let raced = futures_util::future::join_all(held.iter().map(|(_, gpu)| hold(gpu, 2))).await;
    assert!(raced.iter().flatten().count() <= 1);
    assert!(
        raced.iter().all(|outcome| outcome
            .as_ref()
            .err()
            .is_none_or(|error| error.reason() == Reason::QuotaExceeded))
    );
    drop(raced);
    lab.wait_for_usage("alice", "the winner is freed", |usage| usage.memory_bytes == 16 * MIB).await;

    let _idle_elsewhere = cache_a_plan(&held[0].1, 1).await.unwrap();
    let _last = hold(&held[7].1, 2).await.unwrap();
    assert_refused(
        hold(&held[3].1, 1).await,
        Reason::QuotaExceeded,
        "18.0 MiB of your quota of 18.0 MiB over all devices",
    );
    let bob = lab.client("bob").await;
    assert_ne!(bob.device(), "cpu:7");
    hold(&bob, 6).await.unwrap();

    // What a dead worker held is free again.
    crate::support::process::signal(lab.device("bob").await.worker_pid, rustix::process::Signal::KILL);
    lab.wait_for_usage("alice", "its share is back", |usage| usage.memory_bytes == 16 * MIB).await;
    hold(&held[3].1, 2).await.unwrap();
}

#[tokio::test]
async fn leases_objects_and_queued_work_are_counted_over_all_of_a_users_leases() {
    let lab = Lab::start("cpu", "", &["bob", "alice"]);
    lab.edit_users(|text| text + "leases = 2\nobjects = 3\nqueued_commands = 2\n");
    let (first, second) =
        (RawLease::open_on(lab.channel("alice")).await, RawLease::open_on(lab.channel("alice")).await);
    let third = lab.options("alice").connect(&lab.daemon.address).await.map(drop);
    assert!(assert_refused(third, Reason::QueueFull, "may hold 2 leases").retry_after().is_some());

    let mut stream = first.attach().await;
    stream.call(raw::create_graph(ADDER, &adder())).await.unwrap();
    stream.call(raw::create(1, &counting(4, 0))).await.unwrap();
    second.create(1, &counting(4, 0)).await.unwrap();
    assert_refused(
        second.create(2, &counting(4, 0)).await,
        Reason::LimitExceeded,
        "3 tensors and graphs in all your leases",
    );

    (0..50).for_each(|_| _ = stream.send(raw::add_one(1, 1, u32::MAX)));
    lab.wait_for_usage("alice", "her queue is full", |usage| usage.queued_commands == 2).await;
    let shed = assert_refused(second.read(1).await, Reason::QueueFull, "2 commands");
    assert!((Duration::from_millis(10)..=Duration::from_secs(5)).contains(&shed.retry_after().unwrap()));
    checked_gemm(&lab.client("bob").await, 1).await.unwrap();

    first.close().await;
    lab.wait_for_usage("alice", "her queue is empty", |usage| usage.queued_commands == 0).await;
    second.create(2, &counting(4, 0)).await.unwrap();
    checked_gemm(&lab.client("alice").await, 2).await.unwrap();
}

#[tokio::test]
async fn open_calls_are_bounded_for_each_user() {
    let lab = Lab::start("cpu", "--max-calls 2", &["alice", "bob"]);
    let (first, second) =
        (RawLease::open_on(lab.channel("alice")).await, RawLease::open_on(lab.channel("alice")).await);
    let streams = (first.attach().await, second.attach().await);
    assert_refused(first.read(1).await, Reason::QueueFull, "2 calls open");
    checked_gemm(&lab.client("bob").await, 1).await.unwrap();
    drop(streams);
    eventually("she may call again", async || first.create(1, &counting(1, 0)).await.is_ok()).await;
}

#[tokio::test]
async fn a_message_that_stalls_holds_only_its_own_users_bytes_in_flight() {
    let lab = Lab::start("cpu", "--max-message 2MiB --max-incoming-bytes 2MiB", &["alice", "bob"]);
    let (hers, his, large) = (
        RawLease::open_on(lab.channel("alice")).await,
        RawLease::open_on(lab.channel("bob")).await,
        counting(MIB / 4, 0),
    );
    let token = vec![("authorization", format!("Bearer {}", lab.tokens["alice"]))];
    let stalled = tokio::spawn(raw::call_by_hand(
        lab.daemon.address.clone(),
        "GemmService/Gemm",
        token,
        2 * MIB as usize,
        vec![0; 100],
    ));
    let try_hers = async || {
        let request =
            CreateTensorRequest { lease_id: "none".to_owned(), handle: 1, tensor: Some((&large).into()) };
        checked(hers.tensors().create_tensor(request).await).unwrap_err()
    };
    // A call of hers that came first would make the stalled one the one that is refused.
    tokio::time::sleep(Duration::from_secs(1)).await;
    eventually("her large calls are refused", async || {
        try_hers().await.message().contains("2.0 MiB of your messages are still arriving")
    })
    .await;
    his.create(1, &large).await.unwrap();
    // A small call, such as a renewal, passes.
    hers.create(1, &counting(4, 0)).await.unwrap();

    let mut stream = hers.attach().await;
    stream.send(raw::create(2, &large));
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert!(stream.next().now_or_never().is_none(), "the stream was not held back");
    stalled.abort();
    stream.next().await.1.unwrap();
}

#[tokio::test]
#[ignore = "needs an NVIDIA GPU"]
async fn on_cuda_a_private_workers_context_globals_and_local_memory_count() {
    let lab =
        Lab::start("cuda", "", &["alice --own-kernels --memory 2GiB", "poor --own-kernels --memory 100MiB"]);
    let private = async |user| lab.options(user).own_kernels(true).connect(&lab.daemon.address).await;
    assert_refused(private("poor").await.map(drop), Reason::QuotaExceeded, "a private worker needs");
    let gpu = private("alice").await.unwrap();
    let context = lab.usage("alice").await.memory_bytes;
    assert!((384 * MIB..1024 * MIB).contains(&context), "{context}");

    let load = async |language: &str, code: String| {
        let builder = GraphBuilder::default();
        let node =
            builder.op("Kernel", [builder.input("x", F32, [1])]).with(language, code).with("entry", "k");
        node.with("arguments", ["$out"]).output("y");
        let graph = gpu.build_graph(&builder)?;
        graph.launch().input("x", counting(1, 0)).await.map(drop)
    };
    let source = |bytes: u64| {
        format!("__device__ char big[{bytes}]; __global__ void k(float *y) {{ *y = big[threadIdx.x]++; }}")
    };
    let ptx = |bytes: u64| {
        format!(
            ".version 7.0\n.target sm_52\n.address_size 64\n.visible .global .align 4 .b8 big[{bytes}];\n.visible .entry k(.param .u64 y) {{\n\
             .reg .u64 %address;\n.reg .f32 %value;\nld.param.u64 %address, [y];\nld.global.f32 %value, [big];\nst.f32 [%address], %value;\nret;\n}}\n"
        )
    };
    let local = "__global__ void k(float *y) { volatile float own[16384]; for (int i = 0; i < 16384; i++) own[i] = i; *y = own[threadIdx.x]; }";
    assert_refused(load("source", source(1900 * MIB)).await, Reason::QuotaExceeded, "globals needs 1.9 GiB");
    assert_refused(load("ptx", ptx(1900 * MIB)).await, Reason::QuotaExceeded, "globals needs 1.9 GiB");
    assert_refused(load("source", local.to_owned()).await, Reason::QuotaExceeded, "local memory needs");
    load("source", source(100 * MIB)).await.unwrap();
    load("ptx", ptx(200 * MIB)).await.unwrap();
    assert_eq!((lab.usage("alice").await.memory_bytes - context) / MIB, 300);
    gpu.close().await.unwrap();
    lab.wait_for_usage("alice", "all of it is back", |usage| usage.memory_bytes == 0).await;
}

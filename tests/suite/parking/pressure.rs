//! Idle leases make way when the device is short of memory.

use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use telegpu_client::DType::{F32, I64};
use telegpu_client::{GraphBuilder, HostTensor, Reason, Transport};

use super::{FLOATS_PER_MIB, Site, add_one_in_place, assert_holds, hold, pattern, plus};
use crate::support::lab::Lab;
use crate::support::process::signal;
use crate::support::{Backend, adder, assert_refused, eventually, filled, on_both_backends, scalar};

on_both_backends!(
    eight_users_with_three_times_the_device_get_right_answers,
    a_plans_scratch_parks_an_idle_lease_whose_launches_then_go_on,
    a_parked_lease_outlives_its_worker,
    with_park_idle_the_device_is_left_to_other_programs,
);

const QUICK: &str = "--device-memory 16MiB --park-after 50ms";

/// They all start at once, so each has a part of its tensors when the device is full. The budget holds half of the rest.
async fn eight_users_with_three_times_the_device_get_right_answers(backend: Backend) {
    let names = Vec::from_iter((0..8).map(|user| format!("user{user}")));
    let users = Vec::from_iter(names.iter().map(String::as_str));
    let site = Site::start(backend, "--device-memory 64MiB --park-memory 64MiB --park-after 50ms", &users);
    let work = async |(user, seed): (&&str, u64)| {
        let gpu = site.options(user).same_host(seed % 2 == 0).connect(&site.daemon.address).await.unwrap();
        let graph = gpu.build_graph(&adder()).unwrap();
        let values = [2, 5, 17].map(|mebibytes| pattern(mebibytes * FLOATS_PER_MIB, seed + mebibytes));
        let tensors = values.each_ref().map(|values| gpu.upload(values).unwrap());
        for _ in 0..3 {
            for tensor in &tensors {
                add_one_in_place(&graph, tensor).await;
            }
            tokio::time::sleep(Duration::from_millis(150)).await;
        }
        (tensors, values)
    };
    let results = join_all(users.iter().zip(0..).map(work)).await;
    assert!(!site.state_files("tensors").is_empty());
    for (tensors, values) in &results {
        for (tensor, values) in tensors.iter().zip(values) {
            assert!(tensor.download().await.unwrap() == plus(values, 3));
        }
    }
    drop(results);
    eventually("the files are gone", async || site.state_files("tensors").is_empty()).await;
    assert_eq!(site.usage("user0").await.parked_bytes, 0);
}

async fn a_plans_scratch_parks_an_idle_lease_whose_launches_then_go_on(backend: Backend) {
    let lab = Lab::start(backend.name(), QUICK, &["alice", "bob"]);
    let alice = lab.client("alice").await;
    let x = hold(&alice, 6, 1).await.unwrap();
    let step = alice.upload(&scalar(1.0)).unwrap();
    let graph = alice.build_graph(&adder()).unwrap();
    // These repeat, so the server sends the later ones to the worker without checking them again.
    let add = async || graph.launch().input("x", &x).input("step", &step).output("sum", &x).await.unwrap();
    for _ in 0..3 {
        add().await;
    }

    let builder = GraphBuilder::default();
    let table = builder.input("column", F32, [256 * 12, 1]) + builder.input("row", F32, [1024]);
    table.reduce_sum(&[1]).output("y");
    builder.no_fuse(true);
    let launch = lab.client("bob").await.build_graph(&builder).unwrap().launch();
    let sums =
        launch.input("column", filled(F32, &[256 * 12, 1], 1.0)).input("row", filled(F32, &[1024], 2.0));
    assert_eq!(sums.await.unwrap().get("y").unwrap().to_f64_vec(), vec![3072.0; 256 * 12]);
    assert_eq!(lab.leases("alice").await[0].parked_bytes, (6 << 20) + 4);

    add().await;
    add().await;
    assert!(x.download().await.unwrap() == plus(&pattern(6 * FLOATS_PER_MIB, 1), 5));
}

#[tokio::test]
async fn only_the_tensors_that_are_used_come_back_and_a_failed_one_keeps_its_error() {
    let lab = Lab::start("cpu", QUICK, &["alice", "bob"]);
    let alice = lab.client("alice").await;
    let [used, freed, kept] =
        [hold(&alice, 1, 1).await, hold(&alice, 4, 2).await, hold(&alice, 5, 3).await].map(Result::unwrap);
    let empty = alice.upload(&pattern(0, 0)).unwrap();
    let builder = GraphBuilder::default();
    builder.op("Gather", [builder.input("x", F32, ["n"]), builder.input("at", I64, [1])]).output("y");
    let graph = alice.build_graph(&builder).unwrap();
    let failed = alice.upload(&pattern(1, 0)).unwrap();
    let at = alice.upload(&HostTensor::new([1], [3_i64]).unwrap()).unwrap();
    let gather = async || graph.launch().input("x", &used).input("at", &at).output("y", &failed).await;
    gather().await.unwrap();
    gather().await.unwrap();
    // The repeat fails on the device, so only the worker knows that its output is bad.
    let builder = GraphBuilder::default();
    (builder.input("at", I64, [1]) * builder.input("by", I64, [1])).output("y");
    let scale = alice.build_graph(&builder).unwrap().launch().input("at", &at).output("y", &at);
    scale.input("by", HostTensor::new([1], [1_i64 << 30]).unwrap()).await.unwrap();
    assert_refused(gather().await, Reason::IndexOutOfRange, "");

    let _his = hold(&lab.client("bob").await, 12, 4).await.unwrap();
    drop(freed);
    assert_holds(&used, 1).await;
    assert_holds(&empty, 0).await;
    assert_eq!(lab.leases("alice").await[0].parked_bytes, (5 << 20) + 8);
    assert_eq!(lab.leases("bob").await[0].parked_bytes, 0);
    assert_refused(failed.download().await, Reason::IndexOutOfRange, "");
    assert_holds(&kept, 3).await;
}

#[tokio::test]
async fn parked_tensors_count_against_their_users_quota() {
    let lab = Lab::start("cpu", QUICK, &["alice --memory 10MiB", "bob"]);
    let hers = hold(&lab.client("alice").await, 8, 1).await.unwrap();
    drop(hold(&lab.client("bob").await, 12, 2).await.unwrap());
    let usage = lab.usage("alice").await;
    assert_eq!((usage.memory_bytes, usage.parked_bytes), (0, 8 << 20));
    assert_refused(hold(&lab.client("alice").await, 3, 3).await, Reason::QuotaExceeded, "you hold 8.0 MiB");
    assert_holds(&hers, 1).await;
    let _more = hold(&lab.client("alice").await, 2, 3).await.unwrap();
}

#[tokio::test]
async fn a_request_that_is_bound_to_fail_parks_nobody() {
    let lab =
        Lab::start("cpu", "--device-memory 16MiB --park-after 0s", &["alice", "bob --memory 13MiB", "carol"]);
    let _hers = hold(&lab.client("alice").await, 4, 1).await.unwrap();
    let bob = lab.client("bob").await;
    let his = hold(&bob, 6, 2).await.unwrap();
    assert_refused(hold(&bob, 8, 3).await, Reason::QuotaExceeded, "");
    drop(his);
    let carol = lab.client("carol").await;
    let _own = hold(&carol, 8, 4).await.unwrap();
    assert_refused(hold(&carol, 9, 5).await, Reason::OutOfMemory, "");
    assert_eq!(lab.times_parked(), 0);
}

#[tokio::test]
async fn without_a_place_to_park_the_error_says_so_and_nothing_is_lost() {
    for (budget, words) in
        [("0", "--park-memory is too small"), ("7MiB", "of 7.0 MiB of host memory (--park-memory)")]
    {
        let lab = Lab::start("cpu", &format!("{QUICK} --park-memory {budget}"), &["alice", "bob"]);
        let hers = hold(&lab.client("alice").await, 10, 1).await.unwrap();
        assert_refused(hold(&lab.client("bob").await, 10, 2).await, Reason::OutOfMemory, words);
        assert_holds(&hers, 1).await;
    }
}

#[tokio::test]
async fn a_request_that_fits_does_not_wait_for_anothers_move() {
    let site = Site::start(Backend::Cpu, &format!("{QUICK} --park-memory 0"), &["alice", "bob"]);
    let hers = hold(&site.client("alice").await, 10, 1).await.unwrap();
    let bob = site.client("bob").await;
    drop(hold(&bob, 10, 2).await.unwrap());
    // Opening a pipe waits for its other end, so her move lasts for as long as the test likes.
    let file = site.state_files("tensors").remove(0);
    std::fs::remove_file(&file).unwrap();
    rustix::fs::mkfifoat(rustix::fs::CWD, &file, rustix::fs::Mode::RWXU).unwrap();
    let bystander = async {
        let has_begun = async || site.usage("alice").await.memory_bytes == 10 << 20;
        eventually("her tensor has its memory", has_begun).await;
        assert_holds(&hold(&bob, 4, 3).await.unwrap(), 3).await;
        std::fs::File::create(&file).unwrap()
    };
    let (download, _pipe) = tokio::join!(hers.download(), bystander);
    assert!(download.is_err());
}

#[tokio::test]
async fn the_result_of_a_long_launch_is_not_counted_twice() {
    let lab = Lab::start("cpu", "--device-memory 16MiB --memory-wait 1h", &["alice", "bob"]);
    let builder = GraphBuilder::default();
    (builder.input("column", F32, [256 * 8, 1]) + builder.input("row", F32, [1024])).output("y");
    let launch = lab.client("alice").await.build_graph(&builder).unwrap().launch().repeat(1_000_000);
    let launch =
        launch.input("column", filled(F32, &[256 * 8, 1], 1.0)).input("row", filled(F32, &[1024], 2.0));
    let _result = launch.resident().unwrap();
    lab.wait_for_usage("alice", "it runs", |usage| usage.memory_bytes >= 8 << 20).await;
    let bob = lab.client("bob").await;
    let his =
        tokio::time::timeout(Duration::from_secs(60), hold(&bob, 3, 1)).await.expect("he waits for memory");
    assert_holds(&his.unwrap(), 1).await;
}

async fn a_parked_lease_outlives_its_worker(backend: Backend) {
    let lab = Lab::start(backend.name(), QUICK, &["alice", "bob"]);
    let mut sleepers = Vec::new();
    for same_host in [true, false] {
        let gpu = lab.options("alice").same_host(same_host).connect(&lab.daemon.address).await.unwrap();
        let graph = gpu.build_graph(&adder()).unwrap();
        let x = hold(&gpu, 5, 1).await.unwrap();
        sleepers.push((gpu.transport(), gpu, graph, x));
    }
    let his = hold(&lab.client("bob").await, 14, 2).await.unwrap();
    signal(lab.device("bob").await.worker_pid, Signal::KILL);
    assert_refused(his.download().await, Reason::WorkerLost, "1 tensor");
    assert_eq!(sleepers[0].0, Transport::SharedMemory);
    for (transport, gpu, graph, x) in &sleepers {
        add_one_in_place(graph, x).await;
        assert!(x.download().await.unwrap() == plus(&pattern(5 * FLOATS_PER_MIB, 1), 1));
        assert_eq!(gpu.transport(), *transport);
    }
}

/// These are the settings of the page about a card that others use directly.
async fn with_park_idle_the_device_is_left_to_other_programs(backend: Backend) {
    let lab =
        Lab::start(backend.name(), "--device-memory 256MiB --park-idle 200ms --pool-idle 1s", &["alice"]);
    let alice = lab.client("alice").await;
    let x = hold(&alice, 40, 1).await.unwrap();
    let builder = GraphBuilder::default();
    builder.input("x", F32, ["n"]).relu().reduce_max(&[0]).output("y");
    builder.no_fuse(true);
    let graph = alice.build_graph(&builder).unwrap();
    for _ in 0..2 {
        let largest = graph.launch().input("x", &x).await.unwrap();
        assert_eq!(largest.get("y").unwrap().to_f64_vec(), [65_520.0]);
        eventually("the memory is the driver's again", async || {
            let memory = lab.device("alice").await.memory.unwrap();
            memory.used_bytes + memory.pooled_bytes < 40 << 20
        })
        .await;
    }
    assert_refused(hold(&alice, 257, 2).await, Reason::OutOfMemory, "256.0 MiB in all");
}

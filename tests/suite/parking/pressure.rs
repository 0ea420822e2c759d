//! Idle leases make way when the device is short of memory, and busy ones do not thrash.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use rustix::process::Signal;
use telegpu_client::DType::{F32, I64};
use telegpu_client::{Client, Graph, GraphBuilder, HostTensor, Reason, Tensor, Transport};

use super::{FLOATS_PER_MIB, Site, add_one_in_place, assert_holds, hold, pattern, plus};
use crate::sharing::checked_gemm;
use crate::support::lab::Lab;
use crate::support::process::signal;
use crate::support::{Backend, adder, assert_refused, eventually, filled, on_both_backends, scalar};

on_both_backends!(
    eight_users_with_three_times_the_device_get_right_answers,
    a_plans_scratch_parks_an_idle_lease_whose_launches_then_go_on,
    long_runs_whose_scratch_does_not_fit_together_go_in_turn,
    a_parked_lease_outlives_its_worker,
    with_park_idle_the_device_is_left_to_other_programs,
);

const QUICK: &str = "--device-memory 16MiB --park-after 50ms";

/// Keeps a tensor from `hold` in use until `is_over`, and returns how many launches have read it.
async fn keep_busy(gpu: &Client, x: &Tensor, is_over: &AtomicBool) -> u64 {
    let builder = GraphBuilder::default();
    builder.input("x", F32, ["n"]).reduce_max(&[0]).output("largest");
    let graph = gpu.build_graph(&builder).unwrap();
    let mut launches = 0;
    while !is_over.load(SeqCst) {
        let outputs = graph.launch().input("x", x).await.unwrap();
        assert_eq!(outputs.get("largest").unwrap().to_f64_vec(), [65_520.0]);
        launches += 1;
    }
    launches
}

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

/// All tensors fit beside one run's scratch, so nobody has to be parked, to wait for `--memory-wait`, or to plan again.
async fn long_runs_whose_scratch_does_not_fit_together_go_in_turn(backend: Backend) {
    const ROWS: u64 = 256 * 12;
    let users = ["alice", "bob", "carol"];
    let lab = Lab::start(backend.name(), "--device-memory 20MiB --park-after 1h --memory-wait 1h", &users);
    let builder = GraphBuilder::default();
    let table = builder.input("column", F32, [ROWS, 1]) + builder.input("row", F32, [1024]);
    table.reduce_sum(&[1]).output("y");
    builder.no_fuse(true);
    let repeats = if backend == Backend::Cpu { 30 } else { 2000 };
    let run = async |graph: &Graph| {
        let launch = graph.launch().input("column", filled(F32, &[ROWS, 1], 1.0)).repeat(repeats);
        let sums = launch.input("row", filled(F32, &[1024], 2.0)).await.unwrap();
        assert_eq!(sums.get("y").unwrap().to_f64_vec(), vec![3072.0; ROWS as usize]);
    };
    let mut graphs = Vec::new();
    for user in users {
        let graph = lab.client(user).await.build_graph(&builder).unwrap();
        run(&graph).await;
        graphs.push(graph);
    }
    let runs = users.map(|_| Cell::new(0));
    let keep_running = async |graph: &Graph, own: &Cell<u32>| {
        while runs.iter().any(|count| count.get() < 10) {
            run(graph).await;
            own.set(own.get() + 1);
            assert!(own.get() <= 30, "one user keeps the others out: {runs:?}");
        }
    };
    // Alice always has a further launch in her queue.
    let loops = [0, 0, 1, 2].map(|user| keep_running(&graphs[user], &runs[user]));
    join_all(loops).await;
    assert_eq!(lab.times_parked(), 0);
    assert_eq!(lab.device("alice").await.cache.unwrap().evictions, 0);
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

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_newcomer_waits_for_a_busy_lease_and_then_hears_why_it_failed() {
    let lab = Lab::start("cpu", "--device-memory 16MiB --park-after 1m --memory-wait 1s", &["alice", "bob"]);
    let alice = lab.client("alice").await;
    let x = hold(&alice, 10, 1).await.unwrap();
    let is_over = AtomicBool::new(false);
    let bob = lab.client("bob").await;
    let newcomer = async {
        let waits = lab.wait_for_lease("bob", "it is shown as waiting", |lease| lease.waits_for_memory);
        let (refusal, ()) = tokio::join!(hold(&bob, 10, 2), waits);
        assert_refused(refusal, Reason::OutOfMemory, "stayed busy for 1s (--memory-wait)");
        let builder = GraphBuilder::default();
        builder.op("Expand", [builder.input("x", F32, [0_u64; 0]), builder.ints(&[10 << 18])]).output("y");
        let made = bob.build_graph(&builder).unwrap().launch().input("x", scalar(1.0)).resident().unwrap();
        assert_refused(made.get("y").unwrap().download().await, Reason::OutOfMemory, "(--memory-wait)");
        is_over.store(true, SeqCst);
    };
    tokio::join!(keep_busy(&alice, &x, &is_over), newcomer);
    assert_eq!(lab.times_parked(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_write_waits_for_its_turn_rather_than_lose_its_tensor() {
    let lab =
        Lab::start("cpu", "--device-memory 16MiB --park-after 1m --memory-wait 200ms", &["alice", "bob"]);
    let [alice, bob] = [lab.client("alice").await, lab.client("bob").await];
    let hers = hold(&alice, 10, 1).await.unwrap();
    let his = hold(&bob, 4, 2).await.unwrap();
    let builder = GraphBuilder::default();
    let one = builder.input("one", F32, [0_u64; 0]);
    (builder.input("x", F32, ["n"]) + one + one).output("y");
    builder.no_fuse(true);
    let is_over = AtomicBool::new(false);
    let writer = async {
        let launch = bob.build_graph(&builder).unwrap().launch().input("one", scalar(1.0));
        launch.input("x", &his).output("y", &his).await.unwrap();
        is_over.store(true, SeqCst);
    };
    tokio::join!(keep_busy(&alice, &hers, &is_over), writer);
    assert!(lab.times_parked() > 0);
    assert!(his.download().await.unwrap() == plus(&pattern(4 * FLOATS_PER_MIB, 2), 2));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lease_that_has_begun_its_work_waits_for_its_turn_rather_than_fail() {
    let lab =
        Lab::start("cpu", "--device-memory 16MiB --park-after 1m --memory-wait 200ms", &["alice", "bob"]);
    let bob = lab.client("bob").await;
    checked_gemm(&bob, 1).await.unwrap();
    let alice = lab.client("alice").await;
    let hers = hold(&alice, 10, 1).await.unwrap();
    let is_over = AtomicBool::new(false);
    let next_batch = async {
        assert_holds(&hold(&bob, 10, 2).await.unwrap(), 2).await;
        is_over.store(true, SeqCst);
    };
    tokio::join!(keep_busy(&alice, &hers, &is_over), next_batch);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn busy_leases_that_do_not_fit_together_take_long_turns() {
    let lab =
        Lab::start("cpu", "--device-memory 16MiB --park-after 500ms --memory-wait 1s", &["alice", "bob"]);
    let clients = [lab.client("alice").await, lab.client("bob").await];
    let tensors = [hold(&clients[0], 10, 0).await.unwrap(), hold(&clients[1], 10, 1).await.unwrap()];
    let is_over = AtomicBool::new(false);
    let start = std::time::Instant::now();
    let watch = async {
        eventually("they have changed places three times", async || lab.times_parked() > 3).await;
        is_over.store(true, SeqCst);
    };
    let (first, second, ()) = tokio::join!(
        keep_busy(&clients[0], &tensors[0], &is_over),
        keep_busy(&clients[1], &tensors[1], &is_over),
        watch
    );
    assert!(lab.times_parked() as f64 <= 2.0 + 2.0 * start.elapsed().as_secs_f64(), "{}", lab.log());
    assert!(first > 1 && second > 1, "{first} and {second} launches: {}", lab.log());
    assert_holds(&tensors[0], 0).await;
    assert_holds(&tensors[1], 1).await;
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

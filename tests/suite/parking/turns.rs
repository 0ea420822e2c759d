//! Busy leases that do not fit together take turns. None starves, and they do not thrash.

use std::cell::{Cell, RefCell};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::future::join_all;
use telegpu_client::DType::F32;
use telegpu_client::{Client, Graph, GraphBuilder, Reason, Tensor};

use super::{FLOATS_PER_MIB, assert_holds, hold, pattern, plus};
use crate::sharing::checked_gemm;
use crate::support::lab::Lab;
use crate::support::{Backend, assert_refused, eventually, filled, on_both_backends, scalar};

on_both_backends!(long_runs_whose_scratch_does_not_fit_together_go_in_turn);

const ROWS: u64 = 256 * 12;

/// A graph with small inputs, a small result, and 12 MiB of scratch.
fn row_sums() -> GraphBuilder {
    let builder = GraphBuilder::default();
    let table = builder.input("column", F32, [ROWS, 1]) + builder.input("row", F32, [1024]);
    table.reduce_sum(&[1]).output("y");
    builder.no_fuse(true);
    builder
}

async fn use_scratch(row_sums: &Graph, repeats: u32) {
    let launch = row_sums.launch().input("column", filled(F32, &[ROWS, 1], 1.0)).repeat(repeats);
    let sums = launch.input("row", filled(F32, &[1024], 2.0)).await.unwrap();
    assert_eq!(sums.get("y").unwrap().to_f64_vec(), vec![3072.0; ROWS as usize]);
}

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

/// All tensors fit beside one run's scratch, so nobody has to be parked, to wait for `--memory-wait`, or to plan again.
async fn long_runs_whose_scratch_does_not_fit_together_go_in_turn(backend: Backend) {
    let users = ["alice", "bob", "carol"];
    let lab = Lab::start(backend.name(), "--device-memory 20MiB --park-after 1h --memory-wait 1h", &users);
    let repeats = if backend == Backend::Cpu { 30 } else { 2000 };
    let mut graphs = Vec::new();
    for user in users {
        let graph = lab.client(user).await.build_graph(&row_sums()).unwrap();
        use_scratch(&graph, repeats).await;
        graphs.push(graph);
    }
    let runs = users.map(|_| Cell::new(0));
    let keep_running = async |graph: &Graph, own: &Cell<u32>| {
        while runs.iter().any(|count| count.get() < 10) {
            use_scratch(graph, repeats).await;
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

/// Records whose steps follow one another.
#[derive(Default)]
struct Steps(RefCell<Vec<&'static str>>);

impl Steps {
    /// Lists whose turns have followed one another. A lease that loses its turn may still end its step, which counts as none.
    fn turns(&self) -> Vec<&'static str> {
        let steps = self.0.borrow();
        let stretches = steps.chunk_by(|a, b| a == b).filter(|stretch| stretch.len() >= 3);
        let mut turns = Vec::from_iter(stretches.map(|stretch| stretch[0]));
        turns.dedup();
        turns
    }

    fn note(&self, user: &'static str) {
        self.0.borrow_mut().push(user);
        let changes = self.0.borrow().chunk_by(|a, b| a == b).count();
        let turns = self.turns();
        assert!(turns.len() <= 15, "somebody starves: {turns:?}");
        assert!(changes <= 10 * (turns.len() + 3), "they thrash, with {changes} changes in {turns:?}");
    }

    fn all_have_had_turns(&self, users: &[&str]) -> bool {
        let turns = self.turns();
        users.iter().all(|user| turns.iter().filter(|&whose| whose == user).count() >= 3)
    }
}

/// Gives a client for each user, which has begun its work and so waits for its turn.
async fn at_work(lab: &Lab, users: &[&'static str]) -> Vec<(&'static str, Client)> {
    let mut clients = Vec::new();
    for &user in users {
        let gpu = lab.client(user).await;
        checked_gemm(&gpu, 1).await.unwrap();
        clients.push((user, gpu));
    }
    clients
}

/// No two of them fit together. Alice lacks only scratch, which is free between her runs.
#[tokio::test]
async fn each_of_three_gets_whole_turns_although_one_needs_only_scratch() {
    let users = ["alice", "bob", "carol"];
    let lab = Lab::start("cpu", "--device-memory 20MiB --park-after 1m --memory-wait 500ms", &users);
    let steps = Steps::default();
    let work = async |(user, gpu): &(&'static str, Client)| {
        let graph = gpu.build_graph(&row_sums()).unwrap();
        let x = hold(gpu, if *user == "alice" { 4 } else { 12 }, 1).await.unwrap();
        while !steps.all_have_had_turns(&users) {
            x.download_range(0..1).await.unwrap();
            if *user == "alice" {
                use_scratch(&graph, 1).await;
            }
            steps.note(user);
        }
    };
    join_all(at_work(&lab, &users).await.iter().map(work)).await;
}

/// The first tensors of a step fit beside another lease, and the others do not.
#[tokio::test]
async fn a_lease_whose_tensors_return_one_by_one_gets_whole_turns() {
    for users in [&["alice", "bob"][..], &["alice", "bob", "carol"]] {
        let lab = Lab::start("cpu", "--device-memory 32MiB --park-after 1m --memory-wait 500ms", users);
        let steps = Steps::default();
        let work = async |(user, gpu): &(&'static str, Client)| {
            let graph = gpu.build_graph(&row_sums()).unwrap();
            let mut tensors = Vec::new();
            for seed in 0..4 {
                tensors.push(hold(gpu, 4, seed).await.unwrap());
            }
            while !steps.all_have_had_turns(users) {
                for tensor in &tensors {
                    tensor.download_range(0..1).await.unwrap();
                }
                use_scratch(&graph, 1).await;
                steps.note(user);
            }
        };
        let clients = at_work(&lab, users).await;
        let outcome = tokio::time::timeout(Duration::from_secs(90), join_all(clients.iter().map(work))).await;
        assert!(outcome.is_ok(), "somebody starves: {:?}", steps.turns());
    }
}

/// Its tensors would otherwise return without a reservation, and take memory that another lease's command counts on.
#[tokio::test]
async fn a_launch_that_can_never_fit_takes_no_memory_out_of_turn() {
    let lab = Lab::start("cpu", "--device-memory 16MiB --park-after 0s --memory-wait 1h", &["alice", "bob"]);
    let bob = lab.client("bob").await;
    let his = hold(&bob, 10, 2).await.unwrap();
    let alice = lab.client("alice").await;
    let hers = hold(&alice, 10, 1).await.unwrap();
    let builder = GraphBuilder::default();
    let x = builder.input("x", F32, ["n"]);
    (x + x).output("y");
    let refusal = bob.build_graph(&builder).unwrap().launch().input("x", &his).await;
    // The error is about the result, so the tensor has come back, and only in the room that was made for it.
    assert_refused(refusal, Reason::OutOfMemory, "result needs 10.0 MiB");
    assert_holds(&his, 2).await;
    assert_holds(&hers, 1).await;
}

#[tokio::test]
async fn a_private_workers_request_that_can_never_fit_fails_without_a_wait() {
    let flags = "--device-memory 16MiB --park-after 1h --memory-wait 1h";
    let lab = Lab::start("cpu", flags, &["alice --own-kernels", "bob"]);
    let _his = hold(&lab.client("bob").await, 5, 1).await.unwrap();
    let alice = lab.options("alice").own_kernels(true).connect(&lab.daemon.address).await.unwrap();
    let _hers = hold(&alice, 6, 2).await.unwrap();
    let refusal =
        tokio::time::timeout(Duration::from_secs(60), hold(&alice, 11, 3)).await.expect("she waits");
    assert_refused(refusal, Reason::OutOfMemory, "needs 11.0 MiB");
}

/// The worker has the memory of a launch's results long before their lease counts them.
#[tokio::test]
async fn the_results_of_a_launch_that_still_runs_are_worth_waiting_for() {
    let lab = Lab::start("cpu", "--device-memory 16MiB --memory-wait 1h", &["alice", "bob"]);
    let builder = GraphBuilder::default();
    (builder.input("column", F32, [ROWS, 1]) + builder.input("row", F32, [1024])).output("y");
    let alice = lab.client("alice").await;
    let launch = alice.build_graph(&builder).unwrap().launch().repeat(u32::MAX);
    let launch = launch.input("column", filled(F32, &[ROWS, 1], 1.0)).input("row", filled(F32, &[1024], 2.0));
    let _result = launch.resident().unwrap();
    lab.wait_for_usage("alice", "it runs", |usage| usage.memory_bytes >= 12 << 20).await;
    let bob = lab.client("bob").await;
    let end_it = async {
        lab.wait_for_lease("bob", "he waits", |lease| lease.waits_for_memory).await;
        lab.connection("alice").end_lease(1).await.unwrap();
    };
    let upload = async { assert_holds(&hold(&bob, 8, 1).await.unwrap(), 1).await };
    tokio::join!(upload, end_it);
}

//! Plans that are long, or that need much scratch.

use futures_util::future::join_all;
use telegpu_client::DType::{F32, I64};
use telegpu_client::{Client, Graph, GraphBuilder, HostTensor, Reason};

use crate::support::{Backend, Server, assert_refused, counting, filled, on_both_backends};

on_both_backends!(
    a_long_plan_is_instantiated_once_and_follows_its_tensors,
    a_check_in_a_late_segment_fails_the_launch,
    a_cancelled_run_lets_go_of_its_scratch,
    scratch_past_the_caches_limit_costs_no_instantiation,
    a_command_waits_for_the_scratch_of_a_run_before_it,
);

/// So many steps make several segments on any device.
const STEPS: u64 = 1500;

/// Adds a constant of its own to `x` in each of so many steps, and then picks from the sum.
fn long_graph(gpu: &Client, steps: u64) -> Graph {
    let builder = GraphBuilder::default();
    builder.no_fuse(true);
    let x = builder.input("x", F32, ["n"]);
    let add = |sum, step| sum + builder.constant(filled(F32, &[2], (step % 3) as f64)).reduce_max(&[0]);
    (0..steps / 2).fold(x, add).gather(builder.input("ids", I64, [2]), 0).output("y");
    gpu.build_graph(&builder).unwrap()
}

fn ids(values: [i64; 2]) -> HostTensor {
    HostTensor::new([2], values).unwrap()
}

async fn a_long_plan_is_instantiated_once_and_follows_its_tensors(backend: Backend) {
    let server = Server::start(backend, "--cache-instances 1");
    let gpu = server.client().await;
    let graph = long_graph(&gpu, STEPS);
    let before = server.cache().await;
    let loans = async || server.device().await.streams.unwrap().loans;
    let loans_before = loans().await;
    let launch = async |first: u64| {
        let y = graph.launch().input("x", counting(100, first)).input("ids", ids([7, 8])).repeat(2).await;
        assert_eq!(y.unwrap().get("y").unwrap(), &counting(2, first + 7 + STEPS / 2));
    };
    join_all((0..6).map(launch)).await;
    let after = server.cache().await;
    assert_eq!((after.instantiations - before.instantiations, after.replays - before.replays), (1, 12));
    assert!(loans().await - loans_before > 12 * 4, "each segment is a job of its own");

    // An inspection shows the segments as one graph.
    let nodes = graph.inspect().input("x", counting(100, 0)).await.unwrap().running.nodes;
    assert!(nodes.len() as u64 >= STEPS);
    assert!(nodes.iter().skip(400).all(|node| !node.after.is_empty()));
    drop(graph);
    server.assert_unharmed().await;
}

async fn a_check_in_a_late_segment_fails_the_launch(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let graph = long_graph(&gpu, STEPS);
    let launch = |picked| graph.launch().input("x", counting(100, 0)).input("ids", ids(picked));
    let failed = launch([0, 100]).resident().unwrap().remove("y").unwrap();
    let dependent = gpu.gemm(&failed, &failed).submit().unwrap();
    assert_eq!(launch([0, 1]).await.unwrap().get("y").unwrap(), &counting(2, STEPS / 2));
    let cause = assert_refused(failed.ready().await, Reason::IndexOutOfRange, "the index 100");
    assert_eq!(dependent.await.unwrap_err(), cause.inherited());
}

async fn a_cancelled_run_lets_go_of_its_scratch(backend: Backend) {
    let server = Server::start(backend, "--max-operation-time 1h --cache-memory 32MiB");
    let gpu = server.client().await;
    let graph = long_graph(&gpu, 2 * STEPS);
    let x = gpu.upload(&counting(1 << 23, 0)).unwrap();
    let replays = server.cache().await.replays;
    let launch = graph.launch().input("x", &x).input("ids", ids([0, 1])).repeat(1_000_000).submit().unwrap();
    server.wait_until("it runs", |device| device.cache.unwrap().replays > replays).await;
    launch.cancel();
    assert_refused(launch.await, Reason::Cancelled, "cancelled");
    drop(x);
    server.wait_until("the scratch is free", |device| device.memory.unwrap().used_bytes < 1 << 25).await;
}

async fn scratch_past_the_caches_limit_costs_no_instantiation(backend: Backend) {
    let server = Server::start(backend, "--cache-memory 1MiB");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    // The matrix of ones is a constant, which has to be computed again in new scratch.
    let ones = builder.op("ConstantOfShape", [builder.ints(&[1024, 1024])]).with("value", 1.0);
    builder.input("x", F32, [1, 1024]).matmul(ones).output("y");
    let graph = gpu.build_graph(&builder).unwrap();
    let before = server.cache().await;
    let mut bystanders = Vec::new();
    for round in 0..4 {
        let launch = || graph.launch().input("x", filled(F32, &[1, 1024], round.into())).submit().unwrap();
        for y in [launch(), launch()] {
            assert_eq!(y.await.unwrap().get("y").unwrap(), &filled(F32, &[1, 1024], f64::from(1024 * round)));
        }
        // This takes over the memory that the instance last had.
        bystanders.push(gpu.upload(&counting(1 << 20, 5)).unwrap());
    }
    for bystander in bystanders {
        assert_eq!(bystander.download().await.unwrap(), counting(1 << 20, 5));
    }
    let after = server.cache().await;
    assert_eq!((after.misses - before.misses, after.instantiations - before.instantiations), (1, 1));
    server.wait_until("the scratch is free", |device| device.memory.unwrap().used_bytes < 1 << 20).await;
}

async fn a_command_waits_for_the_scratch_of_a_run_before_it(backend: Backend) {
    let server = Server::start(backend, "--device-memory 160MiB");
    let gpu = server.client().await;
    let builder = GraphBuilder::default();
    builder.no_fuse(true);
    let x = builder.input("x", F32, [1]);
    let wide = x.expand(builder.ints(&[24 << 20]));
    let late = (0..STEPS).fold(x, |latest, _| latest.abs());
    // The 96 MiB are in use from the first segment to the last.
    wide.gather(late.cast(I64), 0).output("y");
    let graph = gpu.build_graph(&builder).unwrap();
    let column = gpu.upload(&filled(F32, &[4096, 1], 1.0)).unwrap();
    for _ in 0..4 {
        let replays = server.cache().await.replays;
        let long = graph.launch().input("x", counting(1, 7)).submit().unwrap();
        while server.cache().await.replays == replays {}
        gpu.gemm(&column, &column).trans_b(true).resident().unwrap().ready().await.unwrap();
        assert_eq!(long.await.unwrap().get("y").unwrap(), &counting(1, 7));
    }
}

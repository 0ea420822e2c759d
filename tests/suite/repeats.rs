//! Identical launches that queue up, which the worker merges.

use futures_util::future::try_join_all;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use telegpu_client::{BoundGraph, DType, GraphBuilder};

use crate::support::{Backend, Server, adder, filled, on_both_backends, scalar};

/// Enough that the device is slower than the stream of commands, so that they do queue up.
const CELLS: u64 = 1 << 14;

on_both_backends!(
    merged_launches_each_run_once_and_keep_their_order,
    interleaved_series_keep_their_order,
    draining_waits_for_all_but_the_newest
);

async fn draining_waits_for_all_but_the_newest(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let (counter, builder) =
        (gpu.upload(&filled(DType::F32, &[CELLS], 0.0)).unwrap(), GraphBuilder::default());
    let count = builder.input("count", DType::F32, [CELLS]);
    count.assign(count + builder.scalar(DType::F32, 1.0));
    let graph = gpu
        .build_graph(BoundGraph::new(builder.definition(), [("count".to_owned(), counter)].into()))
        .unwrap();
    let _short = graph.launch().repeat(100).submit().unwrap();
    let endless = graph.launch().repeat(u32::MAX).submit().unwrap();
    gpu.drain(1).await.unwrap();
    assert_eq!(gpu.queued(), 1);
    endless.cancel();
    gpu.drain(0).await.unwrap();
    assert_eq!(gpu.queued(), 0);
}

async fn merged_launches_each_run_once_and_keep_their_order(backend: Backend) {
    let server = Server::start(backend, "");
    let gpu = server.client().await;
    let (counter, builder) =
        (gpu.upload(&filled(DType::F32, &[CELLS], 0.0)).unwrap(), GraphBuilder::default());
    let count = builder.bound("count", &counter);
    count.assign(count + builder.scalar(DType::F32, 1.0));
    let graph = gpu.build_graph(&builder).unwrap();
    let (mut launches, mut reads, mut expected) = (Vec::new(), Vec::new(), 0);
    for (burst, times) in [(1, 1), (2, 1), (900, 1), (3, 2), (900, 3), (900, 1)] {
        launches.extend((0..burst).map(|_| graph.launch().repeat(times).submit().unwrap()));
        expected += burst * times;
        reads.push((counter.start_download().unwrap(), expected));
    }
    for (read, expected) in reads {
        assert_eq!(read.await.unwrap(), filled(DType::F32, &[CELLS], expected.into()));
    }
    let launches = try_join_all(launches).await.unwrap();
    assert!(launches.iter().all(|launch| !launch.run.device_time.is_zero()));
}

async fn interleaved_series_keep_their_order(backend: Backend) {
    let server = Server::start(backend, "");
    let (gpu, mut random) = (server.client().await, SmallRng::seed_from_u64(1));
    let graph = gpu.build_graph(&adder()).unwrap();
    let mut expected = [0.0; 4];
    let tensors = expected.map(|value| gpu.upload(&filled(DType::F32, &[CELLS], value)).unwrap());
    let one = gpu.upload(&scalar(1.0)).unwrap();
    for _ in 0..3000 {
        // Mostly each tensor counts up by itself, and now and then one takes over another's count.
        let target = random.random_range(0..4);
        let source = if random.random_ratio(1, 10) { random.random_range(0..4) } else { target };
        graph
            .launch()
            .input("x", &tensors[source])
            .input("step", &one)
            .output("sum", &tensors[target])
            .submit()
            .unwrap();
        expected[target] = expected[source] + 1.0;
    }
    for (tensor, expected) in tensors.iter().zip(expected) {
        assert_eq!(tensor.download().await.unwrap().to_f64_vec(), [expected; CELLS as usize]);
    }
}

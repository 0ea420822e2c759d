//! Identical launches that queue up, which the worker merges.

use futures_util::future::try_join_all;
use telegpu_client::{DType, GraphBuilder};

use crate::support::{Backend, Server, filled, on_both_backends};

/// Enough that the device is slower than the stream of commands, so that they do queue up.
const CELLS: u64 = 1 << 14;

on_both_backends!(merged_launches_each_run_once_and_keep_their_order);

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

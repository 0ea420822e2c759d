//! The GEMMs of a hot plan try other algorithms, once, and stay right.

use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use telegpu_client::DType::F16;
use telegpu_client::GraphBuilder;
use telegpu_reference::Array;

use crate::support::{Backend, Server};

/// Tuning begins when a plan has had the device for a second.
const HOT: Duration = Duration::from_millis(1500);
/// Each of the two products has seven other algorithms to try.
const ALL_TRIALS: u64 = 14;

/// Launches until the plan is hot and has made that many trials, and then some more. Returns the server's count of trials.
async fn trials_with(flags: &str, awaited: u64) -> u64 {
    let server = Server::start(Backend::Cuda, flags);
    let gpu = server.client().await;
    let random = &mut SmallRng::seed_from_u64(5);
    let shapes: [&[u64]; 4] = [&[24, 4096], &[4096, 200], &[200], &[4096, 4]];
    let [x, wide, bias, narrow] = shapes.map(|shape| Array::small_integers(random, shape));
    let builder = GraphBuilder::default();
    let bind = |name, array: &Array| builder.bound(name, &gpu.upload(&array.tensor(F16)).unwrap());
    let left = bind("x", &x);
    (left.matmul(bind("wide", &wide)) + bind("bias", &bias)).relu().output("y");
    left.matmul(bind("narrow", &narrow)).output("z");
    let y = x.matmul(&wide).zip(&bias, |product, bias| (product + bias).max(0.0));
    let expected = [y, x.matmul(&narrow)].map(|exact| exact.rounded(F16).values);

    let graph = gpu.build_graph(&builder).unwrap();
    let misses = server.cache().await.misses;
    let mut device_time = Duration::ZERO;
    let mut end = HOT;
    while device_time < end {
        let outputs = graph.launch().repeat(2000).await.unwrap();
        assert!(["y", "z"].map(|name| outputs.get(name).unwrap().to_f64_vec()) == expected);
        device_time += outputs.run.device_time;
        if server.cache().await.trials < awaited {
            end = device_time + HOT;
        }
    }
    let cache = server.cache().await;
    assert_eq!(cache.misses - misses, 1, "tuning makes no plan anew");
    cache.trials
}

mod cuda {
    use super::*;

    #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
    #[ignore = "needs an NVIDIA GPU"]
    async fn a_hot_plan_is_tuned_once_unless_that_is_turned_off() {
        let folder = tempfile::tempdir().unwrap();
        let flags = format!("--kernel-cache {}", folder.path().display());
        let trials = if std::env::var_os("TELEGPU_NO_CUBLASLT").is_some() { 0 } else { ALL_TRIALS };
        let test = async {
            assert_eq!(trials_with(&format!("{flags} --no-autotune"), 0).await, 0);
            assert_eq!(trials_with(&flags, trials).await, trials);
            assert_eq!(trials_with(&flags, 0).await, 0, "the results are remembered on disk");
        };
        tokio::time::timeout(crate::support::DEADLINE, test).await.expect("the test hangs");
    }
}

//! The client's memory while its server takes nothing.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use telegpu_client::{Call, DType, HostTensor, Options, Reason, TensorSpec};

use super::{BRIEFLY, row, square};
use crate::support::{Backend, Frozen, Server, assert_refused, eventually};

/// Zeros that show, by the count of references to `alive`, whether anything still holds them.
fn watched_row(alive: &Arc<()>) -> HostTensor {
    struct Watched(Vec<u8>, #[expect(dead_code, reason = "only its count matters")] Arc<()>);
    impl AsRef<[u8]> for Watched {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let bytes = prost::bytes::Bytes::from_owner(Watched(vec![0; 256 << 10], alive.clone()));
    HostTensor::from_bytes(TensorSpec::new(DType::F32, [1, 65_536]).unwrap(), bytes).unwrap()
}

#[tokio::test]
async fn calls_that_time_out_unsent_are_freed_and_the_lease_goes_on() {
    let server = Server::start(Backend::Cpu, "");
    for same_host in [true, false] {
        let gpu = Options::default().same_host(same_host).connect(server.address()).await.unwrap();
        let kept = gpu.upload(&row(2.0)).unwrap();
        kept.ready().await.unwrap();
        let alive = Arc::new(());
        let frozen = Frozen::new(server.daemon.child.id());
        for _ in 0..4 {
            let inline = (0..32).map(|_| gpu.gemm(watched_row(&alive), &kept).trans_b(true).timeout(BRIEFLY));
            let uploaded = (0..32).map(|_| {
                async {
                    let x = gpu.upload(&watched_row(&alive))?;
                    gpu.gemm(&x, &kept).trans_b(true).resident()?.download().await
                }
                .timeout(BRIEFLY)
            });
            let (inline, uploaded) = tokio::join!(join_all(inline), join_all(uploaded));
            for outcome in inline.into_iter().chain(uploaded) {
                assert_refused(outcome, Reason::DeadlineExceeded, "deadline");
            }
        }
        // What the connection's window took must be kept, to be sent again.
        eventually("the unsent rows are freed", async || Arc::strong_count(&alive) < 32).await;
        drop(frozen);
        assert_eq!(gpu.gemm(&kept, &kept).trans_b(true).await.unwrap().to_f64_vec(), [4.0 * 65_536.0]);
        drop(kept);
        gpu.drain(0).await.unwrap();
        assert_eq!(Arc::strong_count(&alive), 1);
    }
    server.assert_unharmed().await;
}

#[tokio::test]
async fn past_a_bound_an_awaited_call_waits_and_any_other_is_refused() {
    let server = Server::start(Backend::Cpu, "");
    let by_bytes = Options::default().max_queued_bytes(2 << 20);
    for options in [by_bytes, Options::default().max_queued_commands(4)] {
        let gpu = options.connect(server.address()).await.unwrap();
        let frozen = Frozen::new(server.daemon.child.id());
        let queued = [(); 4].map(|()| square(&gpu, &row(1.0)).submit().unwrap());
        let refusal = assert_refused(square(&gpu, &row(1.0)).submit(), Reason::QueueFull, "Client::room");
        assert!(refusal.is_retryable() && gpu.check_room().is_err());
        assert_refused(gpu.upload(&row(1.0)), Reason::QueueFull, "4 unanswered");
        assert_refused(gpu.room().timeout(BRIEFLY).await, Reason::DeadlineExceeded, "deadline");

        let mut waiting = join_all((0..20).map(|value| square(&gpu, &row(value.into())).into_future()));
        assert!((&mut waiting).now_or_never().is_none());
        assert_eq!(gpu.queued(), 4);
        drop(frozen);
        for (value, product) in (0..).zip(waiting.await) {
            assert_eq!(product.unwrap().to_f64_vec(), [f64::from(65_536 * value * value)]);
        }
        assert!(join_all(queued).await.iter().all(Result::is_ok));
    }
}

#[tokio::test]
async fn an_upload_counts_only_once_its_tensor_is_dropped() {
    let server = Server::start(Backend::Cpu, "");
    let gpu = Options::default().max_queued_bytes(1 << 20).connect(server.address()).await.unwrap();
    let _frozen = Frozen::new(server.daemon.child.id());
    let weights = [(); 16].map(|()| gpu.upload(&row(1.0)).unwrap());
    gpu.check_room().unwrap();
    drop(weights);
    assert_refused(gpu.check_room(), Reason::QueueFull, "4.0 MiB");
}

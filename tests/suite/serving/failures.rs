//! Launches that fail on the device.

use futures_util::future::join_all;
use telegpu_client::{DType, HostTensor, Reason};
use telegpu_proto::inference::ModelStatisticsRequest;
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;

use super::onnx::Onnx;
use super::{BATCHED, Jam, Shop};
use crate::support::{Backend, assert_refused, filled, http_get, on_both_backends, tensor};

on_both_backends!(
    a_fault_in_the_padding_fails_no_request,
    an_overflow_fails_only_its_own_request_and_is_counted
);

/// The requests that went well, and those that failed.
pub async fn counts(shop: &Shop) -> (u64, u64) {
    let request = ModelStatisticsRequest { name: "m".to_owned(), ..Default::default() };
    let reply = GrpcInferenceServiceClient::new(shop.server.channel()).model_statistics(request).await;
    let statistics = reply.unwrap().into_inner().model_stats.remove(0).inference_stats.unwrap();
    (statistics.success.unwrap().count, statistics.fail.unwrap().count)
}

async fn a_fault_in_the_padding_fails_no_request(backend: Backend) {
    // Each index is an id's distance from the highest, so padding reaches past the table only beside a high id.
    let file = Onnx::default()
        .input("ids", DType::I64, "1 length")
        .weight("table", tensor(DType::F32, &[4], &[10.0, 11.0, 12.0, 13.0]))
        .node("highest ReduceMax ids")
        .node("below Sub highest ids")
        .node("y Gather table below")
        .output("y")
        .file();
    let (shop, model) = Shop::of(backend, "", &file, "[padding]\nlengths = [4]");
    assert_eq!(shop.info("m").await.padded_lengths, [4]);
    let call = async |ids: [i64; 2]| model.infer().input("ids", &HostTensor::new([1, 2], ids).unwrap()).await;
    assert_eq!(call([100, 98]).await.unwrap().get("y").unwrap().to_f64_vec(), [10.0, 12.0]);
    assert_refused(call([100, 90]).await, Reason::IndexOutOfRange, "index 10 ");
    assert_eq!(counts(&shop).await, (1, 1));
}

async fn an_overflow_fails_only_its_own_request_and_is_counted(backend: Backend) {
    let file = Onnx::default()
        .input("x", DType::F32, "batch length 2")
        .weight("w", filled(DType::F32, &[2, 2], 100.0))
        .node("y MatMul x w")
        .output("y")
        .file();
    let (mut shop, model) =
        Shop::of(backend, "--http 127.0.0.1:0", &file, &format!("precision = 'f16'\n{BATCHED}"));
    let http = shop.server.daemon.announcement("monitoring on ");
    let request = |value| model.infer().input("x", &filled(DType::F32, &[1, 3, 2], value));
    // The first runs by itself. The second leads a batch of three, so the spare row repeats it.
    let values = [1.0, 1000.0, 2.0, 3.0];
    let mut jam = Jam::start(&shop.connection).await;
    let mut replies = Vec::new();
    for value in values {
        replies.push(jam.send(request(value)).await);
    }
    drop(jam);
    for (value, reply) in values.into_iter().zip(join_all(replies).await) {
        match reply.unwrap() {
            Ok(reply) => {
                assert!(value < 1000.0, "the overflow went unnoticed");
                assert_eq!(reply.get("y").unwrap().to_f64_vec(), [200.0 * value; 6]);
            }
            Err(error) => assert!(value == 1000.0 && error.message().contains("bf16"), "{value}: {error}"),
        }
    }
    assert_eq!(counts(&shop).await, (3, 1));
    assert!(
        http_get(&http, "/metrics").contains("telegpu_model_failures_total{model=\"m\",version=\"1\"} 1\n")
    );
    let updates = shop.server.cache().await.updates;
    assert!(request(1.0).await.unwrap().is_cache_hit);
    assert_eq!(shop.server.cache().await.updates, updates, "the bucket lost its tensors");
}

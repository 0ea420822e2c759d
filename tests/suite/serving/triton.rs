//! Repositories that were made for Triton, and its extensions of the protocol.

use std::collections::HashMap;

use telegpu_client::models::ModelState;
use telegpu_client::{Connection, DType, Reason};
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::inference::infer_parameter::ParameterChoice::Uint64Param;
use telegpu_proto::inference::{InferParameter, InferenceCall, ModelInferRequest};

use super::onnx::{Onnx, embedder, linear};
use super::{Jam, Shop, Text};
use crate::support::desk::Desk;
use crate::support::{Backend, assert_refused, eventually, filled, on_both_backends};

on_both_backends!(a_config_is_honoured_and_what_is_not_is_named);

const CONFIG: &str = r#"
# As people write it.
name: "m"
platform: "onnxruntime_onnx"
max_batch_size : 4
default_model_filename: 'enc' "oder\056onnx"
input [
  { name: "input_ids", data_type: TYPE_INT64, dims: [ -1 ] },
  { name: "mask" data_type: TYPE_INT64 dims: -1 optional: true },
]
output { name: "sum"; data_type: TYPE_FP32 dims: [4] }
version_policy: { specific: { versions: [1, 2] } }
instance_group [ { count: 1 kind: KIND_GPU gpus: [0] }, < count: 2 gpus: 0 > ]
dynamic_batching { preferred_batch_size: [2, 4] max_queue_delay_microseconds: 100 }
parameters { key: "intra_op_thread_count" value: { string_value: "1 # }" } }
"#;

async fn a_config_is_honoured_and_what_is_not_is_named(backend: Backend) {
    let [one, two, three] = [1.0, 2.0, 3.0].map(embedder);
    let saved = format!("\u{feff}{}", CONFIG.replace('\n', "\r\n"));
    let files = [
        ("m/1/encoder.onnx", &one[..]),
        ("m/2/encoder.onnx", &two),
        ("m/3/encoder.onnx", &three),
        ("m/config.pbtxt", saved.as_bytes()),
    ];
    let shop = Shop::start(backend, "", &files);
    let info = shop.info("m").await;
    assert_eq!((info.max_batch_size, &info.versions[..]), (4, &[1, 2][..]), "{info:?}");
    assert_eq!(
        Vec::from_iter(info.ignored_settings.iter().map(|setting| setting.split(" (").next().unwrap())),
        [
            "dynamic_batching.max_queue_delay_microseconds",
            "dynamic_batching.preferred_batch_size",
            "input.optional",
            "parameters",
            "input \"mask\""
        ]
    );
    assert!(
        Desk::new(shop.server.address()).run("model list").expect(0, "").stdout.contains("input.optional")
    );
    let text = Text::new(0, 2, 3);
    let reply = text.request(&shop.connection.model("m")).await.unwrap();
    assert_eq!((reply.outputs.len(), reply.get("sum").unwrap().to_f64_vec()), (1, text.sums(2.0)));

    shop.write(&[("m/model.toml", b"versions = 'latest'\n[batching]\nmax_batch_size = 2")]);
    let info = shop.connection.load_model("m", None).await.unwrap();
    assert_eq!((info.max_batch_size, info.versions), (2, vec![3]));
    shop.write(&[("m/model.toml", b"[batching]")]);
    assert_eq!(shop.connection.load_model("m", None).await.unwrap().max_batch_size, 4);
}

#[tokio::test]
async fn a_model_goes_on_every_device_unless_its_groups_name_some() {
    let fixed = Onnx::default().input("x", DType::F32, "1 8").node("y Relu x").output("y").file();
    let shop = Shop::start(Backend::Cpu, "--devices 0-2", &[("m/1/model.onnx", &fixed)]);
    for (config, devices, ignored) in [
        ("", 3, ""),
        ("instance_group [{gpus: [0]}, {gpus: 2}]", 2, ""),
        ("instance_group {kind: KIND_CPU}", 3, "instance_group.kind"),
        ("instance_group {count: 9}", 3, "instance_group.count (beyond 8)"),
        ("max_batch_size: 8", 3, "max_batch_size (the model's shapes"),
        ("input {name: 'x' data_type: TYPE_INT32}", 3, "input \"x\" (its type is TYPE_FP32)"),
        ("input {name: 'x' dims: [1, 0x9]}", 3, "input \"x\" (its shape is [1, 8])"),
        ("input {name: 'x' dims: 9 reshape {shape: [1, 8]}}", 3, "input \"x\" (its shape"),
        ("input {name: 'x' dims: 8 reshape {shape: [1, 8]}}", 3, ""),
    ] {
        shop.write(&[("m/config.pbtxt", config.as_bytes())]);
        let info = shop.connection.load_model("m", None).await.unwrap();
        let named = info.ignored_settings.concat();
        assert!(info.devices.len() == devices && named.starts_with(ignored), "{config}: {info:?}");
        assert_eq!(named.is_empty(), ignored.is_empty());
    }
}

#[tokio::test]
async fn a_config_that_cannot_be_honoured_fails_its_model_with_the_cause() {
    let files = [
        ("m/1/model.onnx", &linear(8)[..]),
        ("secret", b"?"),
        ("chain/config.pbtxt", b"ensemble_scheduling {}"),
    ];
    let shop = Shop::start(Backend::Cpu, "", &files);
    let chain = shop.info("chain").await;
    assert!(chain.state() == ModelState::Failed && chain.problem.contains("no ensembles"), "{chain:?}");
    for (config, words) in [
        ("\n\nmax_batch_size: eight", "line 3: max_batch_size: write a whole number"),
        ("max_batch_size: 1\nmax_batch_size: 2", "line 2: max_batch_size: it is set twice"),
        ("max_batch_size = 8", "a colon must follow"),
        ("input { name: \"x\"", "ends inside a pair of braces"),
        ("name: \"m\nx: 1", "not closed on its line"),
        ("name: “m”", "plain quotes"),
        ("input [ {} {} ]", "a comma"),
        ("}", "a field's name"),
        ("input: 3", "in braces"),
        ("\nversion_polcy { all {} }", "line 2: Triton has no setting \"version_polcy\""),
        ("version_policy { specific { version: 1 } }", "no setting \"version_policy.specific.version\""),
        (&"a {".repeat(100_000), "nested too deeply"),
        ("sequence_batching {}", "no state between requests"),
        ("version_policy { all {} latest {} }", "several version policies"),
        ("version_policy { specific {} }", "lists no version"),
        ("default_model_filename: \"../../secret\"", "with no folder"),
        ("default_model_filename: \"other.onnx\"", "no other.onnx"),
        ("output { name: \"y\" label_filename: \"../secret\" }", "put that file in"),
    ] {
        shop.write(&[("m/config.pbtxt", config.as_bytes())]);
        assert_refused(shop.connection.load_model("m", None).await, Reason::InvalidRequest, words);
    }
}

fn request_with(name: &str, value: u64) -> ModelInferRequest {
    let inputs = vec![("x".to_owned(), filled(DType::F32, &[1, 8], 1.0))];
    let parameters =
        HashMap::from([(name.to_owned(), InferParameter { parameter_choice: Some(Uint64Param(value)) })]);
    ModelInferRequest {
        parameters,
        ..InferenceCall { model: "m".to_owned(), inputs, ..Default::default() }.into()
    }
}

async fn queued(connection: &Connection) -> u64 {
    connection.usage().await.unwrap().users[0].queued_commands
}

#[tokio::test]
async fn a_users_requests_run_by_priority_and_end_at_their_timeouts() {
    let (shop, _) = Shop::of(Backend::Cpu, "--threads 1", &linear(8), "instances = 1");
    let mut service = GrpcInferenceServiceClient::new(shop.server.channel());
    let mut jam = Jam::start(&shop.connection).await;
    let (finish, mut finished) = tokio::sync::mpsc::unbounded_channel();
    // The first takes the only instance, and 0 stands for no priority.
    for (priority, count) in [9, 0, 3, 1, 2].into_iter().zip(1..) {
        let mut service = service.clone();
        let finish = finish.clone();
        tokio::spawn(async move {
            service.model_infer(request_with("priority", priority)).await.unwrap();
            finish.send(priority).unwrap();
        });
        jam.wait_for(count).await;
    }
    let late = service.model_infer(request_with("timeout", 1000)).await.unwrap_err();
    assert!(late.code() == tonic::Code::DeadlineExceeded && late.message().contains("1ms"), "{late}");
    eventually("it has left the queue", async || queued(&shop.connection).await == 5).await;
    drop((jam, finish));
    let mut order = Vec::new();
    while finished.recv_many(&mut order, 5).await > 0 {}
    assert_eq!(order, [9, 1, 2, 3, 0]);
}

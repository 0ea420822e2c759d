//! The Open Inference Protocol. `tests/onnx/test_serving.py` holds it to Triton's own clients.

use futures_util::{TryStreamExt, stream};
use telegpu_client::{DType, Reason};
use telegpu_proto::error_from_status;
use telegpu_proto::inference::grpc_inference_service_client::GrpcInferenceServiceClient;
use telegpu_proto::inference::*;

use super::onnx::{Onnx, embedder};
use super::{BATCHED, Shop, Text};
use crate::support::{Backend, assert_refused, on_both_backends, tensor};

on_both_backends!(typed_contents_of_every_type_arrive, a_stream_answers_in_order_and_outlives_an_error);

fn request(text: &Text) -> ModelInferRequest {
    let values = [("input_ids", text.0.concat()), ("attention_mask", vec![1; text.0.concat().len()])];
    let input = |(name, ids): (&str, _)| {
        (name.to_owned(), telegpu_client::HostTensor::new::<i64>(text.shape(), ids).unwrap())
    };
    InferenceCall { model: "m".to_owned(), inputs: values.map(input).into(), ..Default::default() }.into()
}

async fn typed_contents_of_every_type_arrive(backend: Backend) {
    let none = InferTensorContents::default;
    let cases = [
        (DType::F32, "FP32", InferTensorContents { fp32_contents: vec![1.5, 0.0], ..none() }, 1.5),
        (DType::F64, "FP64", InferTensorContents { fp64_contents: vec![-2.5, 0.0], ..none() }, -2.5),
        (DType::I8, "INT8", InferTensorContents { int_contents: vec![-128, 0], ..none() }, -128.0),
        (DType::I32, "INT32", InferTensorContents { int_contents: vec![70_000, 0], ..none() }, 70_000.0),
        (
            DType::I64,
            "INT64",
            InferTensorContents { int64_contents: vec![1 << 40, 0], ..none() },
            2_f64.powi(40),
        ),
        (DType::Bool, "BOOL", InferTensorContents { bool_contents: vec![true, false], ..none() }, 1.0),
    ];
    let file = cases.iter().fold(Onnx::default(), |file, (dtype, name, ..)| {
        file.input(name, *dtype, "2")
            .node(&format!("as_{name} Cast {name} to=11"))
            .output(&format!("as_{name}"))
    });
    let (shop, _) = Shop::of(backend, "", &file.file(), "");
    let inputs = cases.iter().map(|(_, name, contents, _)| InferInputTensor {
        name: name.to_string(),
        datatype: name.to_string(),
        shape: vec![2],
        contents: Some(contents.clone()),
        ..Default::default()
    });
    let mut request = ModelInferRequest {
        model_name: "m".into(),
        id: "7".into(),
        inputs: inputs.collect(),
        ..Default::default()
    };
    let mut service = GrpcInferenceServiceClient::new(shop.server.channel());
    let response = service.model_infer(request.clone()).await.unwrap().into_inner();
    assert_eq!((response.id.as_str(), response.model_name.as_str()), ("7", "m"));
    let reply = Inference::try_from(response).unwrap();
    for (_, name, _, value) in cases {
        assert_eq!(*reply.get(&format!("as_{name}")).unwrap(), tensor(DType::F64, &[2], &[value, 0.0]));
    }
    request.inputs[2].contents = Some(InferTensorContents { int_contents: vec![128, 0], ..none() });
    assert!(service.model_infer(request).await.unwrap_err().message().contains("i8 cannot hold"));
}

#[tokio::test]
async fn a_long_id_is_refused_and_not_kept_for_the_reply() {
    let (shop, _) = Shop::of(Backend::Cpu, "", &embedder(1.0), "");
    let long = ModelInferRequest { id: "x".repeat(1025), ..request(&Text::new(0, 1, 1)) };
    let replies =
        GrpcInferenceServiceClient::new(shop.server.channel()).model_stream_infer(stream::iter([long])).await;
    let reply = replies.unwrap().into_inner().message().await.unwrap().unwrap();
    assert!(reply.error_message.contains("id has 1025 bytes"), "{}", reply.error_message);
    assert_eq!(reply.infer_response.unwrap().id, "");
}

async fn a_stream_answers_in_order_and_outlives_an_error(backend: Backend) {
    let (shop, _) = Shop::of(backend, "", &embedder(1.0), BATCHED);
    let mut texts = Vec::from_iter((0..30).map(|seed| Text::new(seed, 1, 1 + seed % 16)));
    texts[3].0[0][0] = -51;
    let requests =
        texts.iter().enumerate().map(|(id, text)| ModelInferRequest { id: id.to_string(), ..request(text) });
    let replies = GrpcInferenceServiceClient::new(shop.server.channel())
        .model_stream_infer(stream::iter(Vec::from_iter(requests)))
        .await;
    let replies: Vec<_> = replies.unwrap().into_inner().try_collect().await.unwrap();
    assert_eq!(replies.len(), texts.len());
    for (id, (text, reply)) in texts.iter().zip(replies).enumerate() {
        let response = reply.infer_response.unwrap();
        assert_eq!(response.id, id.to_string());
        match id {
            3 => assert!(
                reply.error_message.contains(r#"input "input_ids": the index -51"#),
                "{}",
                reply.error_message
            ),
            _ => text.check(1.0, &response.try_into().unwrap()),
        }
    }
}

#[tokio::test]
async fn metadata_and_config_describe_the_model_without_its_weights() {
    let (shop, _) = Shop::of(Backend::Cpu, "", &embedder(1.0), BATCHED);
    let mut service = GrpcInferenceServiceClient::new(shop.server.channel());
    let metadata = service
        .model_metadata(ModelMetadataRequest { name: "m".into(), version: "1".into() })
        .await
        .unwrap()
        .into_inner();
    let tensors = metadata.inputs.iter().chain(&metadata.outputs);
    assert_eq!(
        Vec::from_iter(
            tensors.map(|tensor| format!("{} {} {:?}", tensor.name, tensor.datatype, tensor.shape))
        ),
        [
            "input_ids INT64 [-1, -1]",
            "attention_mask INT64 [-1, -1]",
            "tokens FP32 [-1, -1, 4]",
            "sum FP32 [-1, 4]"
        ]
    );
    let config = service.model_config(ModelConfigRequest { name: "m".into(), ..Default::default() }).await;
    let config = config.unwrap().into_inner().config.unwrap();
    assert_eq!((config.max_batch_size, &config.output[0].dims[..]), (8, &[-1, 4][..]));
    for (name, version, is_ready) in [("m", "", true), ("m", "2", false), ("n", "", false)] {
        let request = ModelReadyRequest { name: name.into(), version: version.into() };
        assert_eq!(service.model_ready(request).await.unwrap().get_ref().ready, is_ready);
    }
    assert_eq!(
        Vec::from_iter(shop.info("m").await.inputs.iter().map(|input| input.index_limit)),
        [Some(50), None]
    );
}

#[tokio::test]
async fn wrong_requests_are_refused_with_their_cause() {
    use Reason::*;
    let (shop, model) = Shop::of(Backend::Cpu, "--max-message 2MiB", &embedder(1.0), BATCHED);
    let (mut service, text) = (GrpcInferenceServiceClient::new(shop.server.channel()), Text::new(0, 2, 3));
    fn output(name: &str) -> InferRequestedOutputTensor {
        InferRequestedOutputTensor { name: name.to_owned(), ..Default::default() }
    }
    type Change = fn(&mut ModelInferRequest);
    let changes: [(Change, _, _); _] = [
        (|request| request.inputs[0].name = "table".into(), InvalidRequest, r#"no input "table""#),
        (|request| request.inputs[0].name = "attention_mask".into(), InvalidRequest, "given twice"),
        (|request| request.inputs[0].datatype = "BYTES".into(), InvalidTensor, r#""BYTES" is not supported"#),
        (|request| request.inputs[0].datatype = "FP64".into(), TypeMismatch, "declares i64"),
        (|request| request.inputs[0].shape = vec![-1, 3], InvalidTensor, "the extent -1"),
        (|request| request.inputs[0].shape = vec![3, 2], ShapeMismatch, "they must agree"),
        (|request| request.inputs[0].shape = vec![6], ShapeMismatch, "batch×length"),
        (|request| request.inputs[0].shape = vec![2, 4], InvalidTensor, "takes 64 bytes"),
        (|request| request.inputs[0].shape = vec![1 << 40, 1 << 40], ShapeOverflow, "check the shape"),
        (|request| request.raw_input_contents.truncate(1), InvalidRequest, "one for each input"),
        (|request| request.raw_input_contents.clear(), InvalidTensor, "but 0 were given"),
        (
            |request| request.inputs[0].contents.get_or_insert_default().int64_contents.push(1),
            InvalidRequest,
            "both",
        ),
        (|request| request.outputs = vec![output("masked")], InvalidRequest, r#"it has "tokens", "sum""#),
        (|request| request.outputs = vec![output("sum"), output("sum")], InvalidRequest, "twice"),
        (
            |request| {
                drop(request.inputs[0].parameters.insert("shared_memory_region".into(), Default::default()))
            },
            Unsupported,
            "shared_memory",
        ),
        (|request| *request = self::request(&Text::new(0, 100_000, 1)), LimitExceeded, "once padded"),
        (
            |request| *request = self::request(&Text::new(0, 1, 131_050)),
            LimitExceeded,
            "does not fit in a message",
        ),
    ];
    for (change, reason, words) in changes {
        let mut request = request(&text);
        change(&mut request);
        assert_refused(
            service.model_infer(request).await.map_err(|status| error_from_status(&status).unwrap()),
            reason,
            words,
        );
    }
    let reply = text.request(&model).output("sum").await.unwrap();
    assert_eq!((reply.outputs.len(), reply.get("sum").unwrap().to_f64_vec()), (1, text.sums(1.0)));
}

use telegpu_client::{DType, Reason};

use super::onnx::{Onnx, embedder, linear};
use super::{Shop, Text};
use crate::support::{Backend, assert_refused, on_both_backends, tensor};

on_both_backends!(pooling_and_precision_come_from_the_config, an_input_may_decide_a_shape);

async fn pooling_and_precision_come_from_the_config(backend: Backend) {
    let config = "precision = 'f16'\n[pooling]\nmethod = 'mean'\nnormalize = true\n[batching]\n[padding]\nlengths = [8]";
    let ((shop, model), text) = (Shop::of(backend, "", &embedder(0.01), config), Text::new(3, 3, 5));
    let info = shop.info("m").await;
    assert_eq!((info.precision_type(), &info.outputs[0].shape[..]), (Some(DType::F16), &[-1, 4][..]));
    let reply = text.request(&model).await.unwrap();
    let (embedding, sums) = (reply.get("embedding").unwrap(), text.sums(0.01));
    assert_eq!((reply.outputs.len(), embedding.dtype(), embedding.shape()), (1, DType::F32, &[3, 4][..]));
    for (got, sum) in embedding.to_f64_vec().chunks(4).zip(sums.chunks(4)) {
        let norm = sum.iter().map(|value| value * value).sum::<f64>().sqrt();
        assert!(got.iter().zip(sum).all(|(got, sum)| (got - sum / norm).abs() < 2e-3), "{got:?}");
    }
}

fn reshaper() -> Vec<u8> {
    Onnx::default()
        .input("x", DType::F32, "n")
        .input("shape", DType::I64, "2")
        .node("y Reshape x shape")
        .output("y")
        .file()
}

async fn an_input_may_decide_a_shape(backend: Backend) {
    let ((shop, model), values) = (Shop::of(backend, "", &reshaper(), ""), [1., 2., 3., 4., 5., 6.]);
    assert_eq!(shop.info("m").await.outputs[0].shape, [-1, -1]);
    for shape in [[2, 3], [3, 2]] {
        let extents = tensor(DType::I64, &[2], &shape.map(|extent| extent as f64));
        let reply =
            model.infer().input("x", &tensor(DType::F32, &[6], &values)).input("shape", &extents).await;
        assert_eq!(*reply.unwrap().get("y").unwrap(), tensor(DType::F32, &shape, &values));
    }
}

#[tokio::test]
async fn an_axis_that_is_squeezed_only_when_it_is_one_long_stays_in_the_metadata() {
    let column = Onnx::default().input("x", DType::F32, "n 1").node("y Squeeze x").output("y");
    let (shop, _) = Shop::of(Backend::Cpu, "", &column.file(), "");
    assert_eq!(shop.info("m").await.outputs[0].shape, [-1]);
}

#[tokio::test]
async fn the_saved_config_of_0_1_still_serves() {
    let (shop, model) = Shop::of(Backend::Cpu, "", &embedder(1.0), include_str!("../samples/0.1/model.toml"));
    let (info, text) = (shop.info("m").await, Text::new(3, 3, 2));
    assert_eq!(
        (info.precision_type(), info.max_batch_size, info.padded_lengths),
        (Some(DType::F16), 6, vec![4, 16])
    );
    let means = Vec::from_iter(text.sums(1.0).into_iter().map(|sum| sum / 2.0));
    assert_eq!(text.request(&model).await.unwrap().get("embedding").unwrap().to_f64_vec(), means);
}

#[tokio::test]
async fn a_config_is_read_as_people_write_it() {
    let (shop, _) = Shop::of(Backend::Cpu, "", &embedder(1.0), "");
    let text = "\u{feff}version = 1\r\nprecision = \"FP16\" # half\r\ndevices = 0\r\nbatching.max_batch_size = '6'\r\npadding = { lengths = [16, 4, 4] }\r\n";
    shop.write(&[
        ("m/1/model.toml", text.as_bytes()),
        ("flat.onnx", &embedder(1.0)),
        ("flat.toml", text.as_bytes()),
    ]);
    for name in ["m", "flat"] {
        let info = shop.connection.load_model(name, None).await.unwrap();
        assert_eq!(
            (info.precision_type(), info.max_batch_size, info.padded_lengths),
            (Some(DType::F16), 6, vec![4, 16])
        );
    }
}

#[tokio::test]
async fn a_wrong_config_is_refused_with_its_cause() {
    let rows = || Onnx::default().input("x", DType::F32, "batch length");
    let (shop, model) = Shop::of(Backend::Cpu, "", &embedder(1.0), "");
    let (embedder, reshaper, linear) = (embedder(1.0), reshaper(), linear(2));
    let total = rows().node("y ReduceSum x keepdims=0").output("y").file();
    let turned = rows().node("y Transpose x").output("y").file();
    let doubled = rows().node("y Concat x x axis=1").output("y").file();
    let fixed = Onnx::default().input("x", DType::F32, "1 4").node("y Relu x").output("y").file();
    let short = rows().weight("w", tensor(DType::F32, &[4], &[1.0; 4])).node("y Add x w").output("y").file();
    let unmasked =
        Onnx::default().input("x", DType::F32, "batch length 2").node("y Relu x").output("y").file();
    for (file, config, words) in [
        (&unmasked, "[pooling]\nmethod = 'mean'\n[padding]\nlengths = [4]", "would count the padding"),
        (&embedder, "\nprecison = 'f16'", "line 2: unknown field `precison`, expected one of"),
        (&embedder, "precision = 'int8'", r#"line 1: write the precision as "f32""#),
        (&embedder, "version = 2", "folder's name"),
        (&embedder, "devices = [3]", "no device 3"),
        (&embedder, "devices = []", "write the devices"),
        (&embedder, "instances = 0", "from 1 to 8"),
        (&embedder, "batching = true", "such as [batching]"),
        (&embedder, "[batching]\nmax_batch_size = 1000000", "line 2: write a count from 1 to 4096"),
        (&embedder, "[batching]\nprecision = 'f16'", "unknown field `precision`"),
        (&embedder, "[padding]", "missing field `lengths`"),
        (&embedder, "[padding]\nlengths = [0]", "such as [32, 64, 128]"),
        (&embedder, "[padding]\nlengths = [4]\nvalues.ids = 1", r#"no input "ids""#),
        (&embedder, "[padding]\nlengths = [4]\nvalues.input_ids = 0.5", "i64 cannot hold"),
        (&embedder, "[padding]\nlengths = [4]\nvalues.input_ids = 50", "index 50"),
        (&embedder, "[pooling]\nmethod = 'max'", r#""mean", "first" or "last""#),
        (&linear, "[padding]\nlengths = [4]", "varies on axis 1"),
        (&fixed, "[batching]", r#"input "x" does not have the batch"#),
        (&total, "[batching]", r#"output "y" does not have the batch"#),
        (&turned, "[batching]", r#"output "y" does not have the batch"#),
        (&doubled, "[padding]\nlengths = [4]", "cannot be taken off again"),
        (&short, "[padding]\nlengths = [4, 8]", "with a length of 8"),
        (&reshaper, "[padding]\naxis = 0\nlengths = [4]", "decide a shape"),
    ] {
        shop.write(&[("m/2/model.onnx", file), ("m/2/model.toml", config.as_bytes())]);
        let error = shop.connection.load_model("m", None).await.expect_err(config);
        assert!(error.message().contains(words) && error.reason() != Reason::Internal, "{config}: {error}");
    }
    Text::new(0, 1, 3).embed(&model, 1.0).await;
    assert_refused(model.infer().await, Reason::InvalidRequest, r#"missing: "input_ids", "attention_mask""#);
}

//! Sequences that are longer than a model's table of positions.

use telegpu_client::models::TrialKind;
use telegpu_client::{DType, HostTensor, Model, Reason};

use super::Shop;
use super::onnx::{Onnx, embedder};
use crate::support::desk::Desk;
use crate::support::{Backend, Server, assert_refused, filled, on_both_backends};

on_both_backends!(a_sequence_that_is_too_long_hears_the_longest_length);

const POSITIONS: u64 = 20;

/// `y` adds `rows` to `x`. They come from a table with `spare` rows that no position reaches.
fn positioned(spare: u64, rows: impl Fn(Onnx) -> Onnx) -> Vec<u8> {
    let model = Onnx::default()
        .input("x", DType::F32, "batch length")
        .weight("table", filled(DType::F32, &[POSITIONS + spare], 1.0))
        .scalar("zero", DType::I64, 0.0)
        .scalar("one", DType::I64, 1.0)
        .node("shape Shape x")
        .node("length Gather shape one");
    rows(model).node("y Add x rows").output("y").file()
}

/// The ways in which BERT, GPT-2, RoBERTa and a left-padded decoder find their positions.
fn models() -> [(Vec<u8>, Reason); 4] {
    let sliced = positioned(0, |model| {
        model.ints("start", &[0]).node("end Unsqueeze length start").node("rows Slice table start end")
    });
    let counted = positioned(0, |model| {
        model.node("positions Range zero length one").node("rows Gather table positions")
    });
    let summed = positioned(2, |model| {
        model
            .scalar("padding", DType::F32, 0.0)
            .node("is_padding Equal x padding")
            .node("is_token Not is_padding")
            .node("counted Cast is_token to=7")
            .node("running CumSum counted one")
            .node("masked Mul running counted")
            .node("positions Add masked one")
            .node("rows Gather table positions")
    });
    let chosen = positioned(0, |model| {
        model
            .scalar("padding", DType::F32, 0.0)
            .scalar("most", DType::I64, 1e9)
            .node("is_padding Equal x padding")
            .node("counted Range zero length one")
            .node("masked Where is_padding one counted")
            .node("positions Clip masked zero most")
            .node("rows Gather table positions")
    });
    let overrun = Reason::IndexOutOfRange;
    [(sliced, Reason::ShapeMismatch), (counted, overrun), (summed, overrun), (chosen, overrun)]
}

async fn a_sequence_that_is_too_long_hears_the_longest_length(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &embedder(1.0), "");
    let call = async |length| model.infer().input("x", &filled(DType::F32, &[3, length], 2.0)).await;
    for (file, reason) in models() {
        for config in ["", "precision = 'f16'\n[batching]", "[batching]\n[padding]\nlengths = [4, 16]"] {
            shop.write(&[("m/1/model.onnx", &file), ("m/model.toml", config.as_bytes())]);
            let info = shop.connection.load_model("m", None).await.unwrap();
            assert_refused(call(21).await, reason, "is 21, and the longest that the model takes is 20;");
            assert_eq!(call(POSITIONS).await.unwrap().get("y").unwrap().to_f64_vec(), [3.0; 60]);
            assert_eq!(info.max_length, Some(POSITIONS));
            let mut precision = info.trials.iter().filter(|trial| trial.kind() == TrialKind::Precision);
            assert!(precision.all(|trial| trial.length == Some(POSITIONS)), "{info:?}");
        }
    }
}

#[tokio::test]
async fn positions_that_the_caller_sends_have_a_longest_length_too() {
    let file = positioned(0, |model| {
        model.input("position_ids", DType::I64, "batch length").node("rows Gather table position_ids")
    });
    let (_shop, model) = Shop::of(Backend::Cpu, "", &file, "");
    let call = async |positions: Vec<i64>| {
        let positions = HostTensor::new([1, 30], positions).unwrap();
        model.infer().input("x", &filled(DType::F32, &[1, 30], 2.0)).input("position_ids", &positions).await
    };
    assert_refused(call((0..30).collect()).await, Reason::IndexOutOfRange, "the model takes is 20;");
    call((0..15).chain(0..15).collect()).await.unwrap();
}

#[tokio::test]
async fn padding_past_the_longest_length_is_refused_with_it() {
    let (shop, _) = Shop::of(Backend::Cpu, "", &embedder(1.0), "");
    for (file, reason) in &models()[..2] {
        shop.write(&[("m/2/model.onnx", file), ("m/2/model.toml", b"[padding]\nlengths = [16, 32]")]);
        let words = "[padding] has a length of 32, and the longest that the model takes is 20";
        assert_refused(shop.connection.load_model("m", None).await, *reason, words);
    }
    assert_eq!(shop.info("m").await.max_length, None);
}

#[tokio::test]
async fn a_model_that_is_not_served_names_its_longest_length_too() {
    let server = Server::start(Backend::Cpu, "");
    let desk = Desk::new(server.address());
    let words = "is 21, and the longest that the model takes is 20;";
    std::fs::write(desk.path("x.csv"), format!("{}\n", ["2.5"; 21].join(",")).repeat(3)).unwrap();
    for (file, _) in models().into_iter().rev() {
        std::fs::write(desk.path("m.onnx"), file).unwrap();
        desk.run("graph run m.onnx --in x=x.csv").expect(1, words);
    }
    let gpu = server.client().await;
    let graph = gpu.load_model(&Model::from_onnx(desk.path("m.onnx"), true).unwrap()).unwrap();
    let launch = graph.launch().input("x", filled(DType::F32, &[3, 21], 2.0));
    assert_refused(launch.await, Reason::ShapeMismatch, words);
}

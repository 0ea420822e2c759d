//! What the server tries when a model loads.

use serde_json::Value;
use telegpu_client::models::{ModelInfo, ModelState, ModelTrial, TrialKind, TrialVerdict};
use telegpu_client::{DType, Reason};

use super::onnx::{Onnx, embedder, indirect_embedder, linear, table_row, with_table};
use super::{BATCHED, Shop, Text, lab, log_with};
use crate::support::desk::Desk;
use crate::support::{Backend, assert_refused, filled, on_both_backends, tensor};

on_both_backends!(
    padding_that_changes_a_result_is_left_out,
    batching_is_left_out_where_rows_interact,
    settings_that_change_nothing_are_kept,
    a_precision_that_is_too_far_from_f32_fails_the_load,
    the_two_precisions_are_never_on_the_device_together,
);

const PADDED: &str = "[padding]\nlengths = [4, 16]\n";

fn trial(info: &ModelInfo, kind: TrialKind) -> &ModelTrial {
    info.trials.iter().find(|trial| trial.kind() == kind).unwrap_or_else(|| panic!("no {kind:?} in {info:?}"))
}

fn verdicts(info: &ModelInfo) -> Vec<TrialVerdict> {
    info.trials.iter().map(ModelTrial::verdict).collect()
}

/// `y` is the last token's row, whatever the mask says.
fn last_token() -> Vec<u8> {
    with_table(1.0)
        .ints("start", &[-1])
        .ints("end", &[i64::MAX])
        .node("tokens Gather table input_ids")
        .node("y Slice tokens start end one")
        .output("y")
        .file()
}

/// `y` is `x`, plus `share` times its mean square along an axis.
fn mixing(axis: i64, share: f64) -> Vec<u8> {
    Onnx::default()
        .input("x", DType::F32, "batch length")
        .ints("axis", &[axis])
        .scalar("share", DType::F32, share)
        .scalar("zero", DType::F32, 0.0)
        .node("squares Mul x x")
        .node("ones Pow x zero")
        .node("total ReduceSum squares axis")
        .node("count ReduceSum ones axis")
        .node("mean Div total count")
        .node("little Mul mean share")
        .node("y Add x little")
        .output("y")
        .file()
}

/// `y` is `x`, plus the mean along an axis of what it has above 10.
fn beyond_ten(axis: i64) -> Vec<u8> {
    Onnx::default()
        .input("x", DType::F32, "batch length")
        .ints("axis", &[axis])
        .scalar("ten", DType::F32, 10.0)
        .node("less Sub x ten")
        .node("excess Relu less")
        .node("mean ReduceMean excess axis")
        .node("y Add x mean")
        .output("y")
        .file()
}

async fn load(shop: &Shop, file: &[u8], config: &str) -> telegpu_client::Result<ModelInfo> {
    shop.write(&[("m/1/model.onnx", file), ("m/model.toml", config.as_bytes())]);
    shop.connection.load_model("m", None).await
}

async fn padding_that_changes_a_result_is_left_out(backend: Backend) {
    let (shop, model) = Shop::of(backend, "", &last_token(), BATCHED);
    let text = Text::new(2, 1, 3);
    let reply = text.request(&model).await.unwrap();
    assert_eq!(reply.get("y").unwrap().to_f64_vec(), table_row(1.0, text.0[0][2]));
    let info = shop.info("m").await;
    assert_eq!(verdicts(&info), [TrialVerdict::Differs, TrialVerdict::Passed]);
    assert_eq!((&info.padded_lengths[..], info.max_batch_size), (&[][..], 8));

    let row = || Onnx::default().input("x", DType::F32, "batch length");
    let unmasked = with_table(1.0).node("tokens Gather table input_ids").node("y ReduceSum tokens one");
    for (name, file, config) in [
        ("a sum without a mask", unmasked.output("y").file(), PADDED),
        ("a maximum that sees zeros", row().node("y ReduceMax x").output("y").file(), PADDED),
        ("a label", row().node("y ArgMax x axis=1").output("y").file(), PADDED),
        ("a small effect", mixing(1, 1e-4), PADDED),
        ("an effect of large values", beyond_ten(1), PADDED),
        ("one below bf16's rounding", mixing(1, 1e-3), &format!("precision = 'bf16'\n{PADDED}")),
        ("a mask that lets padding through", embedder(1.0), &format!("{PADDED}values.attention_mask = 1")),
    ] {
        let info = load(&shop, &file, config).await.unwrap();
        assert_eq!(trial(&info, TrialKind::Padding).verdict(), TrialVerdict::Differs, "{name}: {info:?}");
        assert!(info.padded_lengths.is_empty(), "{name}");
    }
}

async fn batching_is_left_out_where_rows_interact(backend: Backend) {
    let shares = Onnx::default().input("x", DType::F32, "batch 1").node("y Softmax x axis=0").output("y");
    let (shop, model) = Shop::of(backend, "", &shares.file(), "[batching]");
    let reply = model.infer().input("x", &filled(DType::F32, &[3, 1], 1.0)).await.unwrap();
    assert!(reply.get("y").unwrap().iter_f64().all(|share| (share - 1.0 / 3.0).abs() < 1e-6));
    assert_eq!(shop.info("m").await.max_batch_size, 0);

    // Spare rows repeat the first, so only requests that differ show these.
    let highest =
        Onnx::default().input("x", DType::F32, "batch 2").node("top ReduceMax x").node("y Sub x top");
    for (name, file, config) in [
        ("a maximum", highest.output("y").file(), "[batching]"),
        ("a small effect", mixing(0, 1e-4), "[batching]"),
        ("an effect of large values", beyond_ten(0), "[batching]"),
        ("batches of two", mixing(0, 1.0), "[batching]\nmax_batch_size = 2"),
    ] {
        let info = load(&shop, &file, config).await.unwrap();
        assert_eq!((verdicts(&info), info.max_batch_size), (vec![TrialVerdict::Differs], 0), "{name}");
    }
    let info = load(&shop, &mixing(0, 1.0), BATCHED).await.unwrap();
    assert_eq!((&info.padded_lengths[..], info.max_batch_size), (&[4, 16][..], 0));
}

async fn settings_that_change_nothing_are_kept(backend: Backend) {
    let shop = Shop::start(backend, "", &[]);
    let logarithm = Onnx::default().input("x", DType::F32, "batch length").node("y Log x").output("y").file();
    let inverted = Onnx::default()
        .input("x", DType::F32, "batch length")
        .input("pad_mask", DType::Bool, "batch length")
        .scalar("hidden", DType::F32, -1e9)
        .node("scores Where pad_mask hidden x")
        .node("y Softmax scores")
        .output("y")
        .file();
    for precision in ["f16", "bf16"] {
        for (name, file, values) in [
            ("token ids", embedder(0.01), ""),
            ("computed ids", indirect_embedder(), ""),
            ("positive inputs only", logarithm.clone(), "values.x = 1"),
            ("a mask that marks the padding", inverted.clone(), "values.pad_mask = 1"),
        ] {
            let info =
                load(&shop, &file, &format!("precision = '{precision}'\n{BATCHED}{values}")).await.unwrap();
            assert_eq!(verdicts(&info), [TrialVerdict::Passed; 3], "{name}: {info:?}");
            assert_eq!((&info.padded_lengths[..], info.max_batch_size), (&[4, 16][..], 8));
            assert_eq!(trial(&info, TrialKind::Precision).length, Some(16));
        }
    }
    let info = load(&shop, &embedder(0.01), "precision = 'f16'").await.unwrap();
    let precision = trial(&info, TrialKind::Precision);
    assert_eq!((precision.length, precision.limit), (Some(512), Some(0.02)));
    // Each value of the table is rounded once, to f16's 11 bits.
    assert!((1e-5..5e-4).contains(&precision.difference()), "{precision:?}");
    assert_eq!(load(&shop, &embedder(1.0), "").await.unwrap().trials, []);
}

/// `y` is the difference of two products whose weights are 1 and `1 + gap`, which 16 bits round.
fn cancelling(gap: f64) -> Vec<u8> {
    Onnx::default()
        .input("x", DType::F32, "length 1")
        .weight("twice", tensor(DType::F32, &[1, 2], &[1.0, 1.0]))
        .weight("apart", tensor(DType::F32, &[2, 1], &[1.0 + gap, -1.0]))
        .node("both MatMul x twice")
        .node("y MatMul both apart")
        .output("y")
        .file()
}

async fn a_precision_that_is_too_far_from_f32_fails_the_load(backend: Backend) {
    let shop = Shop::start(backend, "", &[]);
    // Each gap is a little over one step of its type, and that little is lost.
    let f16_gap = 2_f64.powi(-10);
    let bf16_gap = 2_f64.powi(-7);
    let refused = load(&shop, &cancelling(1.03 * f16_gap), "precision = 'f16'").await;
    assert_refused(refused, Reason::InvalidRequest, r#"the limit is 2%; set precision = "f32""#);
    assert_eq!(shop.info("m").await.state(), ModelState::Failed);
    let refused = load(&shop, &cancelling(1.15 * bf16_gap), "precision = 'bf16'").await;
    assert_refused(
        refused,
        Reason::InvalidRequest,
        r#"13% off those in f32, and the limit is 10%; set precision = "f32""#,
    );
    for (gap, config, error) in [
        (1.01 * f16_gap, "precision = 'f16'", 0.01 / 1.01),
        (1.05 * bf16_gap, "precision = 'bf16'", 0.05 / 1.05),
    ] {
        let info = load(&shop, &cancelling(gap), config).await.unwrap();
        assert!((trial(&info, TrialKind::Precision).difference() - error).abs() < 4e-3, "{info:?}");
    }
}

#[tokio::test]
async fn a_model_that_overflows_f16_in_its_trial_fails_the_load() {
    let shop = Shop::start(Backend::Cpu, "", &[]);
    let large = Onnx::default()
        .input("x", DType::F32, "batch 1")
        .weight("w", tensor(DType::F32, &[1, 2], &[5000.0, 5000.0]))
        .weight("v", tensor(DType::F32, &[2, 1], &[5000.0, 5000.0]))
        .node("h MatMul x w")
        .node("y MatMul h v")
        .output("y")
        .file();
    let error = load(&shop, &large, "precision = 'f16'\n[batching]").await.unwrap_err();
    assert!(error.message().contains(r#"set precision = "bf16""#), "{error}");
    load(&shop, &large, "precision = 'bf16'\n[batching]").await.unwrap();
}

async fn the_two_precisions_are_never_on_the_device_together(backend: Backend) {
    // The GPU's workspaces need room too, and the CPU is slow to convert weights.
    let side = if backend == Backend::Cpu { 1024 } else { 8192 };
    let f32_bytes = side * side * 4;
    let config = "precision = 'bf16'\ninstances = 1\n[batching]\nmax_batch_size = 1";
    for (memory, verdict) in
        [(f32_bytes * 11 / 8, TrialVerdict::Passed), (f32_bytes * 7 / 8, TrialVerdict::NotRun)]
    {
        let (shop, model) = Shop::of(backend, &format!("--device-memory {memory}"), &linear(side), config);
        let info = shop.info("m").await;
        assert_eq!(verdicts(&info), [verdict, TrialVerdict::Passed], "{info:?}");
        let reply = model.infer().input("x", &filled(DType::F32, &[1, side], 1.0)).await.unwrap();
        assert_eq!(reply.get("y").unwrap().to_f64_vec(), vec![side as f64; side as usize]);
    }
}

#[tokio::test]
async fn the_list_and_the_log_show_what_the_trials_found() {
    let never_valid = Onnx::default()
        .input("x", DType::F32, "batch 1")
        .node("zero Sub x x")
        .node("y Div zero zero")
        .output("y")
        .file();
    let files: super::Files = &[
        ("last\x1b[2J.onnx", &last_token()),
        ("last\x1b[2J.toml", BATCHED.as_bytes()),
        ("nan.onnx", &never_valid),
        ("nan.toml", b"[batching]"),
    ];
    let shop = Shop::start(Backend::Cpu, "", files);
    let desk = Desk::new(shop.server.address());
    let listed = desk.run("model list").expect(0, "").stdout;
    let left_out =
        r#""last\u{1b}[2J": it is served without [padding], since padding a trial request changed"#;
    let not_run = r#""nan": the trial of [batching] could not run: the model gives NaN"#;
    for words in ["% (off), batching 0%", "batching not tried", left_out, not_run] {
        assert!(listed.contains(words) && !listed.contains('\x1b'), "{listed}");
    }
    let listed: Value = serde_json::from_str(&desk.run("model list --json").stdout).unwrap();
    let padding = &listed[0]["trials"][0];
    assert!(padding["kind"] == "padding" && padding["verdict"] == "differs", "{padding}");
    assert!(padding["difference"].as_f64() > padding["limit"].as_f64(), "{padding}");
    assert!(listed[1]["trials"][0]["verdict"] == "not_run" && listed[1]["max_batch_size"] == 32, "{listed}");

    let log = log_with(&lab(Backend::Cpu, &["ada"], files), not_run).await;
    assert!(log.contains(left_out) && !log.contains("\x1b[2J"), "{log}");
}

#[tokio::test]
async fn a_maximum_over_the_batch_is_found_even_if_no_trial_can_run() {
    let never_valid = Onnx::default()
        .input("x", DType::F32, "batch 1")
        .node("largest ReduceMax x")
        .node("zero Sub largest largest")
        .node("none Mul zero x")
        .node("y Div none none")
        .output("y")
        .file();
    let shop = Shop::start(Backend::Cpu, "", &[("m.onnx", &never_valid), ("m.toml", b"[batching]")]);
    let model = &shop.connection.models().await.unwrap()[0];
    assert_eq!((model.max_batch_size, model.trials[0].verdict()), (0, TrialVerdict::Differs));
    assert!(model.trials[0].note.contains(r#"node "largest" combines"#), "{model:?}");
}

//! `telegpu model` and `telegpu bench model`.

use serde_json::{Value, json};

use super::onnx::{embedder, linear};
use super::{BATCHED, Shop};
use crate::support::desk::{Desk, Ran};
use crate::support::process::command;
use crate::support::{Backend, on_both_backends};

on_both_backends!(the_load_tester_sends_valid_inputs_of_many_lengths);

#[tokio::test]
async fn models_are_listed_loaded_and_unloaded() {
    let shop = Shop::start(Backend::Cpu, "", &[("m.onnx", &embedder(1.0)), ("bad\x1b[2J.onnx", b"?")]);
    let desk = Desk::new(shop.server.address());
    let listed = desk.run("model list").expect(0, "").stdout;
    for words in ["input_ids ?×? i64", "-> tokens ?×?×4 f32", "cpu:0", "failed", r"cannot load version 1 of "]
    {
        assert!(listed.contains(words) && !listed.contains('\x1b'), "{listed}");
    }
    desk.run("model unload m").expect(0, "unloaded");
    let listed: Value = serde_json::from_str(&desk.run("model list --json").stdout).unwrap();
    assert_eq!((&listed[1]["state"], &listed[1]["version"]), (&json!("unloaded"), &json!(null)));
    desk.run("model load m").expect(0, r#"serving version 1 of "m" on cpu:0"#);
    desk.run("model load m --version 4").expect(1, "no version 4");
    desk.run("model load").expect(2, "<NAME>");
}

#[test]
fn a_missing_folder_is_a_wrong_call() {
    let ran = command("telegpud").env("TELEGPU_MODELS", "no-such-folder").output().unwrap();
    Ran::from(ran).expect(2, "name a folder that holds NAME.onnx");
}

async fn the_load_tester_sends_valid_inputs_of_many_lengths(backend: Backend) {
    let (shop, _) = Shop::of(backend, "", &embedder(1.0), BATCHED);
    shop.write(&[("mlp.onnx", &linear(8))]);
    shop.connection.load_model("mlp", None).await.unwrap();
    let desk = Desk::new(shop.server.address());
    for (arguments, label) in [
        ("m --clients 4", "model m, batch 1, lengths 8 to 16"),
        ("m --batch 3 --lengths 20", "model m, input_ids 3×20 i64, attention_mask 3×20 i64"),
        ("mlp", "model mlp, x 1×8 f32"),
    ] {
        let ran = desk.run(&format!("bench model {arguments} --duration 200ms --json")).expect(0, "");
        let report: Value = serde_json::from_str(&ran.stdout).unwrap();
        assert!(ran.stdout.contains(label) && report["requests"].as_u64() > Some(0), "{report}");
        assert!(report["devices"][0].as_str().unwrap().ends_with(") by TCP"), "{report}");
        assert!(report["errors"] == 0 && report["check"]["checked"].as_u64() > Some(0), "{report}");
    }
    desk.run("bench model nope").expect(1, r#"the server has "m", "mlp""#);
    desk.run("bench model m --lengths 9-3").expect(2, "rising range");
    desk.run("bench model m --in ids=ids.npy").expect(2, r#"no input "ids""#);
}

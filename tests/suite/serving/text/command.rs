//! `telegpu embed`, `telegpu rerank` and `telegpu bench embed`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use axum::routing::post;
use axum::{Json, Router};
use serde_json::{Value, json};

use super::hub::{self, WIDTH, assert_near, embedding};
use super::{borrowed, both_models, shop, text};
use crate::serving::write;
use crate::support::Backend;
use crate::support::desk::{Desk, read_f32};
use crate::support::lab::{Lab, administer};

#[tokio::test]
async fn each_line_of_a_file_is_a_text_however_it_was_saved() {
    let shop = shop(Backend::Cpu, "", "");
    let desk = Desk::new(shop.server.address());
    let expected = ["a b", "", "c"].map(embedding).concat();
    let wide = Vec::from_iter("\u{feff}a b\r\n\r\nc\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    for file in [&b"a b\n\nc"[..], b"a b\r\rc\r", "\u{feff}a b\r\n\r\nc\r\n".as_bytes(), &wide] {
        desk.write("texts.txt", file);
        desk.run("embed e --texts texts.txt -o out.npy").expect(0, "9 tokens");
        let (shape, values) = read_f32(desk.open("out.npy"));
        assert_eq!(shape, [3, WIDTH as u64]);
        assert_near(&Vec::from_iter(values.into_iter().map(f64::from)), &expected, 1e-5);
    }
    desk.write("texts.txt", b"caf\xe9");
    desk.run("embed e --texts texts.txt").expect(1, "not text in UTF-8");
    desk.write("texts.txt", format!("{}{}", "a\n".repeat(1030), text(0, 50)));
    desk.run("embed e --texts texts.txt").expect(1, "texts.txt, line 1031: text 1030: it has 52 tokens");
    desk.run("embed e --texts texts.txt -o texts.txt").expect(2, "texts.txt");

    let ranks = desk.run("rerank r a --texts texts.txt --truncate --raw-scores --json").expect(0, "").stdout;
    let ranks: Vec<Value> = serde_json::from_str(&ranks).unwrap();
    let long = ranks.iter().find(|rank| rank["index"] == 1030).unwrap();
    assert_eq!((ranks.len(), &long["text"]), (1031, &json!(text(0, 50))));
    assert_near(&[long["score"].as_f64().unwrap()], &[hub::logit()], 1e-5);
    assert!(desk.run("rerank r a b\x1b[2J").expect(0, "").stdout.ends_with("\tb\\u{1b}[2J\n"));
}

#[tokio::test]
async fn the_load_tester_counts_tokens_and_batches_over_tls() {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("models"), &borrowed(&both_models("")));
    administer(&folder, "cert 127.0.0.1");
    let lab = Lab::start_in(
        folder,
        "cpu",
        "--models models --tls-cert server.pem --tls-key server-key.pem",
        &["ada"],
    );
    let desk = Desk::new(&format!("https://{}", lab.daemon.address));
    desk.write("tokens", &lab.tokens["ada"]);
    let bench =
        format!("bench embed e --ca {}/ca.pem --warmup 0s --requests 30", lab.folder.path().display());
    desk.run(&bench).expect(1, "HTTP 401");
    desk.run(&format!("{bench} --tokens tokens")).expect(1, "the model takes at most 40");
    let bench = format!("{bench} --tokens tokens --lengths 8 --batch 3");
    let report: Value =
        serde_json::from_str(&desk.run(&format!("{bench} --json")).expect(0, "").stdout).unwrap();
    let rate = |name: &str| report[name].as_f64().unwrap();
    assert!((rate("tokens_per_second") / rate("requests_per_second") - 30.0).abs() < 1e-6, "{report}");
    assert_eq!((&report["batch_size"]["max"], &report["split_us"]), (&json!(3), &Value::Null));
    let text = desk.run(&bench).expect(0, "").stdout;
    assert!(text.contains("tokens/s") && text.contains("batch size  mean 3"), "{text}");
    assert!(["device", "GB/s", "network"].iter().all(|figure| !text.contains(figure)), "{text}");
}

#[tokio::test]
async fn the_load_testers_texts_are_as_long_as_the_files() {
    let shop = shop(Backend::Cpu, "", "");
    let desk = Desk::new(shop.server.address());
    desk.write("texts.txt", String::from_iter((0..320).map(|line| text(line, 1 + line * 7 % 32) + "\n")));
    for seed in 0..3 {
        let bench = format!("bench embed e --texts texts.txt --warmup 0s --requests 32 --seed {seed} --json");
        let report: Value = serde_json::from_str(&desk.run(&bench).expect(0, "").stdout).unwrap();
        let rate = |name: &str| report[name].as_f64().unwrap();
        // The file's texts have 16.5 words on average, and the tokenizer adds two tokens.
        assert!((rate("tokens_per_second") / rate("requests_per_second") - 18.5).abs() < 0.6, "{report}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_load_tester_takes_any_server_and_notices_wrong_answers() {
    let calls = Arc::new(AtomicU64::new(0));
    let reply = |first: f64| Json(json!({"data": [{"embedding": [first, 0.6]}]}));
    let routes = Router::new().route("/steady", post(async move || reply(0.8))).route(
        "/drifting",
        post(async move || reply(if calls.fetch_add(1, Relaxed) == 0 { 0.8 } else { -0.8 })),
    );
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let desk = Desk::new(&listener.local_addr().unwrap().to_string());
    tokio::spawn(axum::serve(listener, routes).into_future());
    let bench =
        |path| desk.run(&format!("bench embed other --lengths 4 --warmup 0s --requests 5 --path {path}"));
    let text = bench("/steady").expect(0, "").stdout;
    assert!(
        text.contains("5 succeeded") && !text.contains("tokens/s") && !text.contains("batch size"),
        "{text}"
    );
    bench("/drifting").expect(1, "answers were wrong");
    bench("/nothing").expect(1, "HTTP 404");
}

//! Folders from the hub, as they are downloaded, damaged and replaced.

use rustix::process::Signal;
use telegpu_client::models::ModelState;

use super::hub::{self, assert_near, embedding};
use super::{borrowed, shop};
use crate::serving::onnx::embedder;
use crate::serving::{Shop, Text, lab, log_with};
use crate::support::process::signal;
use crate::support::{Backend, eventually};

/// Returns an embedder's files, with one of them changed or added.
fn with_file(folder: &str, file: &str, change: impl Fn(&[u8]) -> Vec<u8>) -> hub::OwnedFiles {
    let mut files = hub::files(folder, false);
    let path = format!("{folder}/{file}");
    let old = files.extract_if(.., |(name, _)| *name == path).next().unwrap_or_default().1;
    files.push((path, change(&old)));
    files.retain(|(_, bytes)| !bytes.is_empty());
    files
}

#[tokio::test]
async fn a_damaged_folder_is_named_with_its_cause() {
    let text = |text: &'static str| move |_: &[u8]| text.as_bytes().to_vec();
    let index = r#"{"weight_map": {"a": "../good/model.safetensors"}}"#;
    let mut escaping = with_file("escaping", "model.safetensors.index.json", text(index));
    escaping.retain(|(name, _)| !name.ends_with(".safetensors"));
    let mut pickled = with_file("pickled", "pytorch_model.bin", text("?"));
    pickled.retain(|(name, _)| !name.ends_with(".safetensors"));
    let modules = r#"[{"path": "", "type": "custom.Module"}]"#;
    let cases = [
        (
            with_file("cut", "model.safetensors", |old| old[..old.len() - 4].to_vec()),
            "bytes, and should have",
        ),
        (
            with_file("pointer", "model.safetensors", text("version https://git-lfs.github.com/spec/v1")),
            "Git LFS",
        ),
        (with_file("page", "model.safetensors", text("<!DOCTYPE html>")), "no header of safetensors"),
        (
            with_file("comma", "config.json", text(r#"{"model_type": "bert",}"#)),
            "config.json: trailing comma",
        ),
        (with_file("mute", "tokenizer.json", text("")), "it has no tokenizer.json"),
        (with_file("garbled", "tokenizer.json", text("{}")), "tokenizer.json"),
        (with_file("custom", "modules.json", text(modules)), r#"lists "custom.Module""#),
        (with_file("padded", "model.toml", text("[padding]\nlengths = [8]")), "remove [padding]"),
        (
            with_file("long", "model.toml", text("[text]\nmax_length = 41")),
            "the longest that the model takes is 40",
        ),
        (escaping, "leads out of the model's folder"),
        (pickled, "a pickle can run code"),
    ];
    let as_windows_saves = |old: &[u8]| {
        let text = format!("\u{feff}{}\r\n", str::from_utf8(old).unwrap());
        text.encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    let mut files = with_file("good", "config.json", as_windows_saves);
    files.extend(cases.iter().flat_map(|(files, _)| files.clone()));
    let shop = Shop::start(Backend::Cpu, "", &borrowed(&files));
    for (files, words) in &cases {
        let info = shop.info(files[0].0.split('/').next().unwrap()).await;
        assert!(info.state() == ModelState::Failed && info.problem.contains(words), "{info:?}");
    }
    let embeddings = shop.connection.model("good").embed(["a b"]).await.unwrap();
    assert_near(&embeddings.vectors.to_f64_vec(), &embedding("a b"), 1e-5);
}

#[tokio::test]
async fn an_onnx_file_is_served_whatever_lies_beside_it() {
    let mut files =
        [hub::files("numbered", false), hub::files("flat", false), hub::files("versioned/3", false)].concat();
    files.extend(with_file("inside", "tokenizer.json", |_| b"{".to_vec()));
    files.extend(
        ["numbered/1/model.onnx", "flat.onnx", "inside/model.onnx"]
            .map(|name| (name.to_owned(), embedder(1.0))),
    );
    let shop = Shop::start(Backend::Cpu, "", &borrowed(&files));
    for name in ["numbered", "flat", "inside"] {
        Text::new(0, 1, 3).embed(&shop.connection.model(name), 1.0).await;
        let error = shop.connection.model(name).embed(["a"]).await.unwrap_err();
        assert!(error.message().contains("takes no text"), "{error}");
    }
    let info = shop.info("versioned").await;
    assert_eq!(
        (info.version, info.text_task.as_str(), info.max_text_length),
        (Some(3), "embedding", Some(40))
    );
}

#[tokio::test]
async fn a_new_worker_gets_the_weights_that_were_loaded_although_their_file_is_gone() {
    let shop = shop(Backend::Cpu, "", "");
    std::fs::remove_dir_all(shop.folder.path().join("e")).unwrap();
    let worker = shop.server.device().await.worker_pid;
    signal(worker, Signal::KILL);
    shop.server.wait_until("there is a new worker", |device| ![0, worker].contains(&device.worker_pid)).await;
    let model = shop.connection.model("e");
    eventually("the model is back", async || model.embed(["a"]).await.is_ok()).await;
    assert_near(&model.embed(["c d"]).await.unwrap().vectors.to_f64_vec(), &embedding("c d"), 1e-5);
}

#[tokio::test]
async fn a_new_worker_never_gets_weights_that_were_overwritten() {
    let lab = lab(Backend::Cpu, &["ada"], &borrowed(&hub::files("e", false)));
    let file = lab.folder.path().join("models/e/model.safetensors");
    let length = file.metadata().unwrap().len() as usize;
    std::fs::write(&file, vec![0; length]).unwrap();
    let connection = lab.connection("ada");
    signal(connection.devices().await.unwrap()[0].worker_pid, Signal::KILL);
    log_with(&lab, "was written to after the model was read").await;
    assert!(connection.model("e").embed(["a"]).await.is_err());
}

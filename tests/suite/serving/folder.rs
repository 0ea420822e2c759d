//! Folders that hold something else than `model.onnx`.

use telegpu_client::models::ModelState;

use super::onnx::embedder;
use super::{Shop, Text, lab, log_with};
use crate::support::Backend;
use crate::support::desk::Desk;

#[tokio::test]
async fn a_folder_with_any_kind_of_model_is_served_or_listed_as_failed() {
    let model = embedder(1.0);
    let shop = Shop::start(
        Backend::Cpu,
        "",
        &[
            ("encoder/encoder.onnx", &model),
            ("hub/onnx/model.onnx", &model),
            ("binary/1/model.bin", b"?"),
            ("script/model.py", b"?"),
            ("weights/model.safetensors", b"?"),
            ("flat.pt", b"?"),
            ("hollow/1/model.onnx/notes.txt", b"?"),
            ("triton/1/model.onnx/model.onnx", &model),
            ("newer/1/model.onnx", &model),
            ("newer/2/model.plan", b"?"),
            ("company/3/model.onnx", &model),
            ("company/backup.onnx", &model),
            ("beside.onnx", &model),
            ("beside.pt", b"?"),
            ("beside/weights.bin", b"?"),
            ("scripts/export.py", b"?"),
            ("empty/model.toml", b""),
            ("empty/1/README.md", b"?"),
        ],
    );
    let expected = [
        ("beside", Some(1), ""),
        ("binary", None, r#""model.bin" is no ONNX file"#),
        ("company", Some(3), ""),
        ("encoder", None, r#"has "encoder.onnx", but no model.onnx"#),
        ("flat", None, "export the model as flat.onnx"),
        ("hollow", None, "model.onnx is a folder"),
        ("hub", Some(1), ""),
        ("newer", Some(1), r#"version 2 of "newer": "model.plan""#),
        ("script", None, r#""model.py" is no ONNX file"#),
        ("triton", Some(1), ""),
        ("weights", None, "model.safetensors"),
    ];
    let models = shop.connection.models().await.unwrap();
    assert_eq!(
        Vec::from_iter(models.iter().map(|model| model.name.as_str())),
        expected.map(|(name, ..)| name)
    );
    for (model, (_, version, words)) in models.iter().zip(expected) {
        let state = if version.is_some() { ModelState::Ready } else { ModelState::Failed };
        assert_eq!((model.state(), model.version), (state, version), "{model:?}");
        assert!(model.problem.contains(words) && model.problem.is_empty() == words.is_empty(), "{model:?}");
    }
    Text::new(0, 1, 3).embed(&shop.connection.model("triton"), 1.0).await;
}

#[tokio::test]
async fn odd_names_stay_text_in_the_list_and_the_log() {
    let model = embedder(1.0);
    let files: super::Files = &[
        ("a\\.onnx", &model),
        ("a\\\\.onnx", &model),
        ("b\x1b[2J\nforged.onnx", &model),
        ("c\x1b[2J\nforged.pt", b"?"),
        ("d/\x1b[2J\nforged.onnx", &model),
        ("e\x1b[2J\nforged.onnx", &model),
        ("e\x1b[2J\nforged/model.onnx", &model),
        ("last.onnx", &model),
    ];
    let shop = Shop::start(Backend::Cpu, "", files);
    let listed = Desk::new(shop.server.address()).run("model list").expect(0, "").stdout;
    let log = log_with(&lab(Backend::Cpu, &["ada"], files), r#""last" on"#).await;
    assert!(listed.contains("\na\\ ") && listed.contains("\na\\\\ "), "{listed}");
    assert!(log.contains(r#""a\\" on"#) && log.contains(r#""a\\\\" on"#), "{log}");
    for text in [listed, log] {
        assert!(!text.contains("\x1b[2J") && !text.contains("\nforged"), "{text}");
        assert!(text.contains(r"c\u{1b}[2J\nforged"), "{text}");
    }
}

#[tokio::test]
async fn a_link_that_leads_nowhere_is_listed_as_failed() {
    let shop = Shop::start(Backend::Cpu, "", &[("m.onnx", &embedder(1.0))]);
    std::os::unix::fs::symlink("unmounted", shop.folder.path().join("linked")).unwrap();
    let error = shop.connection.load_model("linked", None).await.unwrap_err();
    assert!(error.message().contains("a link that leads nowhere"), "{error}");
}

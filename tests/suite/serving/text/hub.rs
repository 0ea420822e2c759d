//! A tiny BERT as the hub would have it, whose results are easy to work out.
//!
//! Its layer adds nothing to the residuals, so a token's vector is its normalised embedding.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::json;

pub const WIDTH: usize = 8;
pub const LONGEST: usize = 40;
const WORDS: [&str; 8] = ["[UNK]", "[CLS]", "[SEP]", "a", "b", "c", "d", "overflow"];

pub type OwnedFiles = Vec<(String, Vec<u8>)>;

fn entry(table: usize, row: usize, column: usize) -> f64 {
    ((table * 31 + row * 17 + column * column * 7 + row * column * 3) % 23) as f64 / 16.0 - 0.7
}

fn word_entry(id: usize, column: usize) -> f64 {
    // This token's vector is the only one with almost nothing but a first element.
    if WORDS[id] == "overflow" { f64::from(column == 0) * 500.0 } else { entry(0, id, column) }
}

/// Returns the files of an embedder or a reranker, in this folder.
pub fn files(folder: &str, is_reranker: bool) -> OwnedFiles {
    let mut tensors = Vec::new();
    let mut add = |name: String, shape: &[usize], value: &dyn Fn(usize, usize) -> f64| {
        let values = (0..shape.iter().product()).map(|at: usize| value(at / WIDTH, at % WIDTH) as f32);
        tensors.push((name, shape.to_vec(), Vec::from_iter(values.flat_map(f32::to_le_bytes))));
    };
    let embeddings = |name| format!("bert.embeddings.{name}_embeddings.weight");
    add(embeddings("word"), &[WORDS.len(), WIDTH], &word_entry);
    add(embeddings("position"), &[LONGEST, WIDTH], &|row, column| entry(1, row, column));
    add(embeddings("token_type"), &[2, WIDTH], &|row, column| entry(2, row, column));
    let layer = |name: &str| format!("bert.encoder.layer.0.{name}");
    for norm in [
        "bert.embeddings.LayerNorm".to_owned(),
        layer("attention.output.LayerNorm"),
        layer("output.LayerNorm"),
    ] {
        add(format!("{norm}.weight"), &[WIDTH], &|_, _| 1.0);
    }
    for part in ["query", "key", "value"] {
        add(layer(&format!("attention.self.{part}.weight")), &[WIDTH, WIDTH], &|row, column| {
            entry(3, row, column)
        });
    }
    // Only that token's first element is large enough to overflow f16 here.
    add(layer("intermediate.dense.weight"), &[WIDTH, WIDTH], &|_, column| f64::from(column == 0) * 26_000.0);
    for part in ["attention.output", "output"] {
        add(layer(&format!("{part}.dense.weight")), &[WIDTH, WIDTH], &|_, _| 0.0);
    }
    let views = tensors
        .iter()
        .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap()));
    let mut views = Vec::from_iter(views);

    let head = [("bert.pooler.dense.weight".to_owned(), WIDTH), ("classifier.weight".to_owned(), 1)];
    let ones = Vec::from_iter((0..WIDTH * WIDTH).flat_map(|at| f32::from(at % WIDTH == 1).to_le_bytes()));
    views.extend(head.iter().map(|(name, rows)| {
        (name, TensorView::new(Dtype::F32, vec![*rows, WIDTH], &ones[..4 * rows * WIDTH]).unwrap())
    }));
    let class = if is_reranker { "BertForSequenceClassification" } else { "BertForMaskedLM" };
    let config = json!({"model_type": "bert", "architectures": [class], "num_hidden_layers": 1, "num_attention_heads": 1});
    let files = [
        ("model.safetensors", safetensors::serialize(views, None).unwrap()),
        ("config.json", config.to_string().into_bytes()),
        ("tokenizer.json", tokenizer().to_string().into_bytes()),
    ];
    files.map(|(name, bytes)| (format!("{folder}/{name}"), bytes)).into()
}

fn tokenizer() -> serde_json::Value {
    let vocabulary =
        serde_json::Map::from_iter(WORDS.iter().zip(0..).map(|(&word, id)| (word.to_owned(), json!(id))));
    json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 1], "sep": ["[SEP]", 2]},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"},
    })
}

pub fn ids(text: &str) -> Vec<usize> {
    let words =
        text.split_whitespace().map(|word| WORDS.iter().position(|&known| known == word).unwrap_or(0));
    [1].into_iter().chain(words).chain([2]).collect()
}

fn vector(id: usize, position: usize) -> Vec<f64> {
    let sums =
        (0..WIDTH).map(|column| word_entry(id, column) + entry(1, position, column) + entry(2, 0, column));
    let mean = sums.clone().sum::<f64>() / WIDTH as f64;
    let deviation = (sums.clone().map(|sum| (sum - mean).powi(2)).sum::<f64>() / WIDTH as f64).sqrt();
    sums.map(|sum| (sum - mean) / deviation).collect()
}

/// Returns the mean of a text's vectors.
pub fn embedding(text: &str) -> Vec<f64> {
    let vectors = Vec::from_iter(ids(text).into_iter().zip(0..).map(|(id, position)| vector(id, position)));
    (0..WIDTH)
        .map(|column| vectors.iter().map(|vector| vector[column]).sum::<f64>() / vectors.len() as f64)
        .collect()
}

/// The reranker reads only its first token, so it gives every pair this logit.
pub fn logit() -> f64 {
    vector(1, 0)[1].tanh()
}

pub fn unit(vector: &[f64]) -> Vec<f64> {
    let length = vector.iter().map(|value| value * value).sum::<f64>().sqrt();
    vector.iter().map(|value| value / length).collect()
}

#[track_caller]
pub fn assert_near(got: &[f64], expected: &[f64], tolerance: f64) {
    let is_near = got.len() == expected.len()
        && got.iter().zip(expected).all(|(got, expected)| (got - expected).abs() < tolerance);
    assert!(is_near, "{got:?} is not {expected:?}");
}

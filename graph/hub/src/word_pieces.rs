//! Makes BERT's tokenizer of a `vocab.txt`, for the many folders that are older than `tokenizer.json`.

use std::path::Path;

use serde_json::{Map, Value, json};
use telegpu_graph::{Quoted, Result, refuse};

use crate::files::{read_json_or_default, read_text};

pub const VOCABULARY_FILE: &str = "vocab.txt";
const CLASSES: [&str; 2] = ["BertTokenizer", "DistilBertTokenizer"];
/// Each has its key in `tokenizer_config.json`, and its usual spelling.
const SPECIAL_TOKENS: [(&str, &str); 5] = [
    ("unk_token", "[UNK]"),
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

/// Other tokenizers have a `vocab.txt` too, such as those that first cut Japanese into words.
pub fn is_of_bert(model_type: &str, tokenizer_class: Option<&str>) -> bool {
    match tokenizer_class {
        Some(class) => CLASSES.contains(&class.trim_end_matches("Fast")),
        None => ["bert", "distilbert"].contains(&model_type),
    }
}

/// Returns what its `tokenizer.json` would hold, with BERT's defaults for the normaliser.
pub fn tokenizer_json(path: &Path, config: &Map<String, Value>) -> Result<String> {
    let mut vocabulary = Map::new();
    for (word, id) in read_text(path)?.lines().zip(0_u32..) {
        vocabulary.insert(word.to_owned(), id.into());
    }
    let added: Map<String, Value> = read_json_or_default(&path.with_file_name("added_tokens.json"))?;
    if let Some(word) = added.keys().find(|&word| !vocabulary.contains_key(word)) {
        refuse!(
            Unsupported,
            "added_tokens.json has {}, which {VOCABULARY_FILE} lacks; load and save the tokenizer with Transformers, to get its tokenizer.json",
            Quoted(word)
        );
    }
    let mut special = Vec::new();
    for (key, usual) in SPECIAL_TOKENS {
        let word =
            config.get(key).and_then(|token| token.get("content").unwrap_or(token).as_str()).unwrap_or(usual);
        let Some(id) = vocabulary.get(word) else {
            refuse!(InvalidRequest, "{} lacks the token {}; download it again", path.display(), Quoted(word));
        };
        special.push((word, id));
    }
    let describe = |(word, id): &(&str, &Value)| json!({"id": id, "content": word, "special": true, "normalized": false, "single_word": false, "lstrip": false, "rstrip": false});
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": Value::from_iter(special.iter().map(describe)),
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "strip_accents": null, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": special[1], "sep": special[2]},
        "model": {
            "type": "WordPiece",
            "unk_token": special[0].0,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    });
    Ok(tokenizer.to_string())
}

//! The files in which sentence-transformers and the tokenizer say how a text is prepared.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use telegpu_graph::{Error, Quoted, Result, refuse};

use crate::config::Config;
use crate::files::{exists, read_json, read_json_or_default};
use crate::word_pieces::{self, VOCABULARY_FILE};

/// Older releases named the file `sentence_bert_config.json` after each of these.
const FAMILIES: [&str; 7] = ["bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"];
/// These classes take `tokenizer.json` as it is.
const PLAIN_CLASSES: [&str; 2] = ["PreTrainedTokenizerFast", "TokenizersBackend"];
/// Each has a key of `tokenizer_config.json`, and the part of `tokenizer.json`, its type and its key that this goes over.
const OVERRIDES: [(&str, &str, &str, &str); 4] = [
    ("do_lower_case", "normalizer", "BertNormalizer", "lowercase"),
    ("strip_accents", "normalizer", "BertNormalizer", "strip_accents"),
    ("tokenize_chinese_chars", "normalizer", "BertNormalizer", "handle_chinese_chars"),
    ("add_prefix_space", "pre_tokenizer", "ByteLevel", "add_prefix_space"),
];

/// How a text is prepared for the model.
#[derive(Clone, Default)]
pub struct TextSettings {
    /// The path of `tokenizer.json`, or else of BERT's `vocab.txt`, if the folder has one.
    pub tokenizer: Option<PathBuf>,
    tokenizer_config: Map<String, Value>,
    /// The most tokens that the model was made for.
    pub max_length: Option<u64>,
    pub truncates_left: bool,
    lowercases: bool,
    /// Whether a text that spells a special token, such as `[SEP]`, is split like any other.
    pub splits_special_tokens: bool,
    /// Texts that go before a caller's own, by their names.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    pub pools_prompt: bool,
    /// Whether the folder has a chat template, and does not say that its texts go without that.
    pub may_expect_chat: bool,
}

#[derive(Default, Deserialize)]
struct TransformerFile {
    max_seq_length: Option<u64>,
    do_lower_case: Option<bool>,
    /// This says for each kind of input how the model is called.
    modality_config: Option<Map<String, Value>>,
    processing_kwargs: Option<Map<String, Value>>,
    /// These two go over `tokenizer_config.json`.
    tokenizer_args: Option<Map<String, Value>>,
    processor_kwargs: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
struct PromptsFile {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
}

impl TransformerFile {
    fn read(path: &Path) -> Result<Self> {
        let file: Self = read_json(path)?;
        if file.modality_config.as_ref().is_some_and(|kinds| kinds.contains_key("message")) {
            refuse!(
                Unsupported,
                r#"{} puts each text into a chat template, which is code and is never run; remove its modality "message", and send texts in that form"#,
                path.display()
            );
        }
        if file
            .processing_kwargs
            .iter()
            .flatten()
            .any(|(_, options)| options.as_object().is_none_or(|options| !options.is_empty()))
        {
            refuse!(
                Unsupported,
                "{} has processing_kwargs, which are not built in; remove them if the results may change, and set any length under [text] in model.toml",
                path.display()
            );
        }
        Ok(file)
    }
}

impl TextSettings {
    /// `transformer` is the folder of the model itself, which `modules.json` names.
    pub(crate) fn read(
        folder: &Path,
        transformer: &Path,
        model: &Config,
        pools_prompt: bool,
    ) -> Result<Self> {
        let own = FAMILIES.map(|family| transformer.join(format!("sentence_{family}_config.json")));
        let own = own.iter().find(|path| exists(path)).map(|path| TransformerFile::read(path)).transpose()?;
        let is_of_sentence_transformers = own.is_some();
        let own = own.unwrap_or_default();
        let PromptsFile { prompts, default_prompt_name } =
            read_json_or_default(&folder.join("config_sentence_transformers.json"))?;
        let prompts = prompts.into_iter().flatten().map(|(name, prompt)| (name, prompt.unwrap_or_default()));
        let prompts = BTreeMap::from_iter(prompts);
        if let Some(name) = default_prompt_name.as_ref().filter(|&name| !prompts.contains_key(name)) {
            refuse!(
                InvalidRequest,
                "config_sentence_transformers.json has the default prompt {}, which is not among its prompts; add it",
                Quoted(name)
            );
        }
        let mut config: Map<String, Value> =
            read_json_or_default(&transformer.join("tokenizer_config.json"))?;
        config.extend(own.max_seq_length.map(|length| ("model_max_length".to_owned(), length.into())));
        config.extend(own.tokenizer_args.into_iter().chain(own.processor_kwargs).flatten());
        // A tokenizer without a limit has 10³⁰ here.
        let max_length = config
            .get("model_max_length")
            .and_then(Value::as_f64)
            .filter(|length| (1.0..1e9).contains(length));
        let has_template = config.get("chat_template").is_some_and(|template| !template.is_null())
            || exists(&transformer.join("chat_template.jinja"));
        let class =
            config.get("tokenizer_class").and_then(Value::as_str).or(model.tokenizer_class.as_deref());
        let vocabulary = word_pieces::is_of_bert(&model.model_type, class).then_some(VOCABULARY_FILE);
        let places = ["tokenizer.json", "onnx/tokenizer.json"].into_iter().chain(vocabulary);
        Ok(Self {
            tokenizer: places.map(|name| transformer.join(name)).find(|path| exists(path)),
            max_length: max_length.map(|length| length as u64),
            truncates_left: config.get("truncation_side").is_some_and(|side| side == "left"),
            lowercases: own.do_lower_case.unwrap_or(false),
            splits_special_tokens: config.get("split_special_tokens").is_some_and(|flag| flag == true),
            prompts,
            default_prompt: default_prompt_name,
            pools_prompt,
            may_expect_chat: has_template && !is_of_sentence_transformers,
            tokenizer_config: config,
        })
    }

    /// Reads the tokenizer, and makes the changes to it that Transformers would.
    pub fn tokenizer_json(&self, path: &Path) -> Result<String> {
        let mut parts: BTreeMap<String, Box<RawValue>> = if path.ends_with(VOCABULARY_FILE) {
            serde_json::from_str(&word_pieces::tokenizer_json(path, &self.tokenizer_config)?)
                .map_err(Error::internal)?
        } else {
            read_json(path)?
        };
        let class = self.tokenizer_config.get("tokenizer_class").and_then(Value::as_str);
        let is_plain = class.is_some_and(|class| PLAIN_CLASSES.contains(&class));
        for (setting, part, kind, key) in OVERRIDES.into_iter().filter(|_| !is_plain) {
            let flag = self.tokenizer_config.get(setting).filter(|flag| flag.is_boolean());
            let Some((flag, json)) = flag.zip(parts.get_mut(part)) else { continue };
            let mut component: Value = serde_json::from_str(json.get()).map_err(Error::internal)?;
            if component["type"] == kind {
                component[key] = flag.clone();
                *json = to_raw_value(&component).map_err(Error::internal)?;
            }
        }
        if self.lowercases {
            let own = parts.remove("normalizer").map(|json| serde_json::from_str(json.get()));
            let own: Option<Value> = own.transpose().map_err(Error::internal)?.flatten();
            let steps = Vec::from_iter([json!({"type": "Lowercase"})].into_iter().chain(own));
            let both = to_raw_value(&json!({"type": "Sequence", "normalizers": steps}));
            parts.insert("normalizer".to_owned(), both.map_err(Error::internal)?);
        }
        serde_json::to_string(&parts).map_err(Error::internal)
    }
}

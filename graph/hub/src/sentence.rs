//! The files in which sentence-transformers and the tokenizer say how a text is prepared and pooled.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use telegpu_graph::{Quoted, Result, refuse};

use crate::files::{below, exists, read_json, read_json_or_default};
use crate::modules::Module;
use crate::pooling::Mode;

/// The flags of older releases, in the order in which their results are joined.
const MODE_FLAGS: [(&str, Mode); 6] = [
    ("pooling_mode_cls_token", Mode::First),
    ("pooling_mode_max_tokens", Mode::Max),
    ("pooling_mode_mean_tokens", Mode::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Mode::SumOverRoot),
    ("pooling_mode_weightedmean_tokens", Mode::WeightedMean),
    ("pooling_mode_lasttoken", Mode::Last),
];

/// What `modules.json` lists.
pub struct Pipeline {
    /// The folder of the model that gives a vector for each token.
    pub transformer: PathBuf,
    /// This is empty if the folder does not say how to pool.
    pub pooling: Vec<Mode>,
    pub pools_prompt: bool,
    pub modules: Vec<Module>,
}

/// How a text is prepared for the model.
#[derive(Clone, Default)]
pub struct TextSettings {
    /// The path of `tokenizer.json`, if the folder has one.
    pub tokenizer: Option<PathBuf>,
    /// The most tokens that the model was made for.
    pub max_length: Option<u64>,
    pub truncates_left: bool,
    pub lowercases: bool,
    /// Texts that go before a caller's own, by their names.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    pub pools_prompt: bool,
}

#[derive(Deserialize)]
struct Listed {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

#[derive(Deserialize)]
struct PoolingFile {
    pooling_mode: Option<Modes>,
    include_prompt: Option<bool>,
    #[serde(flatten)]
    flags: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "pooling_mode names no way to pool")]
enum Modes {
    One(Mode),
    Several(Vec<Mode>),
}

#[derive(Default, Deserialize)]
struct TransformerFile {
    max_seq_length: Option<u64>,
    do_lower_case: Option<bool>,
    /// This says for each kind of input how the model is called.
    modality_config: Option<BTreeMap<String, Value>>,
}

#[derive(Default, Deserialize)]
struct PromptsFile {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
}

#[derive(Default, Deserialize)]
struct TokenizerFile {
    /// A tokenizer without a limit has 10³⁰ here.
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
}

impl Pipeline {
    pub fn read(folder: &Path) -> Result<Self> {
        let listed: Vec<Listed> = read_json_or_default(&folder.join("modules.json"))?;
        let mut pipeline = Self {
            transformer: folder.to_owned(),
            pooling: Vec::new(),
            pools_prompt: true,
            modules: Vec::new(),
        };
        for (position, Listed { path, class }) in listed.iter().enumerate() {
            let path = below(folder, path)?;
            let name = class.strip_prefix("sentence_transformers.").and_then(|name| name.rsplit('.').next());
            match (position, name) {
                (0, Some("Transformer")) => pipeline.transformer = path,
                (1, Some("Pooling")) => pipeline.read_pooling(&path)?,
                (2.., Some("Dense")) => pipeline.modules.push(Module::Dense(path)),
                (2.., Some("Normalize")) => pipeline.modules.push(Module::Normalize),
                (2.., Some("Dropout")) => {}
                _ => refuse!(
                    Unsupported,
                    "modules.json lists {}, and only a Transformer, a Pooling, and then Dense and Normalize are built in; export the whole model as model.onnx",
                    Quoted(class)
                ),
            }
        }
        Ok(pipeline)
    }

    fn read_pooling(&mut self, folder: &Path) -> Result<()> {
        let file: PoolingFile = read_json(&folder.join("config.json"))?;
        self.pools_prompt = file.include_prompt.unwrap_or(true);
        self.pooling = match file.pooling_mode {
            Some(Modes::One(mode)) => vec![mode],
            Some(Modes::Several(modes)) => modes,
            None => {
                let is_set = |flag: &str| file.flags.get(flag) == Some(&Value::Bool(true));
                MODE_FLAGS.into_iter().filter(|(flag, _)| is_set(flag)).map(|(_, mode)| mode).collect()
            }
        };
        if self.pooling.is_empty() {
            self.pooling.push(Mode::Mean);
        }
        Ok(())
    }
}

impl TextSettings {
    /// Reads the settings of a folder that has no `modules.json`, or whose model is whole without it.
    pub fn read(folder: &Path) -> Result<Self> {
        Self::read_with(folder, folder, true)
    }

    pub(crate) fn read_with(folder: &Path, transformer: &Path, pools_prompt: bool) -> Result<Self> {
        let own: TransformerFile = read_json_or_default(&transformer.join("sentence_bert_config.json"))?;
        if own.modality_config.is_some_and(|kinds| kinds.contains_key("message")) {
            refuse!(
                Unsupported,
                "sentence_bert_config.json puts each text into a chat template, which is code and is never run; remove its modality \"message\", and send texts in that form"
            );
        }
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
        let tokenizer: TokenizerFile = read_json_or_default(&transformer.join("tokenizer_config.json"))?;
        let of_tokenizer = tokenizer.model_max_length.filter(|length| (1.0..1e9).contains(length));
        let places = ["tokenizer.json", "onnx/tokenizer.json"].map(|name| transformer.join(name));
        Ok(Self {
            tokenizer: places.into_iter().find(|path| exists(path)),
            max_length: own.max_seq_length.or(of_tokenizer.map(|length| length as u64)),
            truncates_left: tokenizer.truncation_side.is_some_and(|side| side == "left"),
            lowercases: own.do_lower_case.unwrap_or(false),
            prompts,
            default_prompt: default_prompt_name,
            pools_prompt,
        })
    }
}

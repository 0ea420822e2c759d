//! The files in which sentence-transformers says how the vectors of a text's tokens become its embedding.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value;
use telegpu_graph::{Quoted, Result, refuse};

use crate::files::{below, read_json, read_json_or_default};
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
    /// Only this many leading elements of the embedding are kept.
    pub dimensions: Option<u32>,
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
struct ModuleFile {
    module_input_name: Option<String>,
    module_output_name: Option<String>,
}

#[derive(Default, Deserialize)]
struct ModelFile {
    truncate_dim: Option<u32>,
}

impl Pipeline {
    /// Makes that of a folder which has only the model itself.
    pub fn plain(folder: &Path) -> Self {
        Self {
            transformer: folder.to_owned(),
            pooling: Vec::new(),
            pools_prompt: true,
            modules: Vec::new(),
            dimensions: None,
        }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let listed: Vec<Listed> = read_json_or_default(&folder.join("modules.json"))?;
        let model: ModelFile = read_json_or_default(&folder.join("config_sentence_transformers.json"))?;
        let mut pipeline = Self { dimensions: model.truncate_dim, ..Self::plain(folder) };
        for (position, Listed { path, class }) in listed.iter().enumerate() {
            let path = below(folder, path)?;
            let name = class.strip_prefix("sentence_transformers.").and_then(|name| name.rsplit('.').next());
            if position >= 2 {
                check_reads_embedding(&path)?;
            }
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

    pub fn steps_after_pooling(&self) -> Vec<Module> {
        self.modules.iter().cloned().chain(self.dimensions.map(Module::Truncate)).collect()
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

/// A module can be told to work on something else, such as the vectors of the tokens.
fn check_reads_embedding(folder: &Path) -> Result<()> {
    let file: ModuleFile = read_json_or_default(&folder.join("config.json"))?;
    let mut names = file.module_input_name.into_iter().chain(file.module_output_name);
    if let Some(name) = names.find(|name| name != "sentence_embedding") {
        refuse!(
            Unsupported,
            "{} works on {}, and only modules for the pooled embedding are built in",
            folder.display(),
            Quoted(&name)
        );
    }
    Ok(())
}

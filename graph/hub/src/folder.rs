//! A hub folder as a whole: what its model is for, and its graph.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use telegpu_graph::{DType, GraphBuilder, GraphDef, Result, refuse};
use telegpu_onnx::{Model, Pooling, PoolingMethod};

use crate::architectures;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, plain};
use crate::files::{exists, read_json, read_json_or_default};
use crate::modules::{self, Module};
use crate::network::Network;
use crate::pooling::{Mode, pool};
use crate::sentence::Pipeline;
use crate::text_settings::TextSettings;
use crate::tokens::{Tokens, Vocabulary};
use crate::weight::Weight;

/// Where a hub folder has its ONNX export.
pub const ONNX_FILE: &str = "onnx/model.onnx";
/// The output of an export that includes its pooling.
pub const SENTENCE_OUTPUT: &str = "sentence_embedding";
const TOKEN_OUTPUTS: [&str; 2] = ["last_hidden_state", "token_embeddings"];
const CONFIG_FILE: &str = "config.json";
/// The classes whose heads give no vector and no class for a text. Any other head is left off.
const OTHER_HEADS: [&str; 5] = [
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForMultipleChoice",
    "ForImageClassification",
    "ForConditionalGeneration",
];

pub struct HubFolder {
    path: PathBuf,
    config: Config,
    pipeline: Pipeline,
    /// This is the pooling that was asked for in place of the folder's own.
    chosen_pooling: Option<Pooling>,
}

/// What a model gives for each text.
#[derive(Clone, PartialEq)]
pub enum Task {
    Embedding,
    /// The labels are those that the folder names.
    Classification {
        labels: Vec<String>,
        scores: Scores,
    },
    Other,
}

/// What a classifier's logits stand for.
#[derive(Clone, Copy, PartialEq)]
pub enum Scores {
    OneOfTheClasses,
    EachClassByItself,
    /// They are the results of a regression, and no probabilities.
    Quantities,
}

/// A graph for [packed texts](crate::Vocabulary::pack), whose further inputs are the weights, in this order.
pub struct Built {
    pub definition: GraphDef,
    pub weights: Vec<Weight>,
    pub vocabulary: Vocabulary,
    pub dtype: DType,
}

impl HubFolder {
    /// Says whether a folder looks like one from the hub.
    pub fn is_at(path: &Path) -> bool {
        let has = |name: &str| exists(&path.join(name));
        let has_weights =
            ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"].into_iter().any(has);
        has(ONNX_FILE) || has("modules.json") || (has(CONFIG_FILE) && (has_weights || has("tokenizer.json")))
    }

    /// `pooling` takes the place of the folder's own, and of its normalising.
    pub fn open(path: &Path, pooling: Option<Pooling>) -> Result<Self> {
        let mut pipeline = Pipeline::read(path)?;
        let config_file = pipeline.transformer.join(CONFIG_FILE);
        let has_export = exists(&path.join(ONNX_FILE));
        let config: Config =
            if has_export { read_json_or_default(&config_file)? } else { read_json(&config_file)? };
        if let Some(pooling) = &pooling {
            pipeline.pooling = vec![match pooling.method {
                PoolingMethod::First => Mode::First,
                PoolingMethod::Last => Mode::Last,
                _ => Mode::Mean,
            }];
            pipeline.modules.pop_if(|module| *module == Module::Normalize);
            pipeline.modules.extend(pooling.normalize.then_some(Module::Normalize));
        }
        Ok(Self { path: path.to_owned(), config, pipeline, chosen_pooling: pooling })
    }

    /// Reads what the files beside a plain `model.onnx` say of its texts. That model is served as it is, so it must
    /// itself do all that `modules.json` lists. `is_whole` says that it has the output [`SENTENCE_OUTPUT`].
    pub fn beside_export(path: &Path, is_whole: bool, is_pooled: bool) -> Result<(TextSettings, Task)> {
        let pipeline = if is_whole { Pipeline::plain(path) } else { Pipeline::read(path)? };
        let only_pools = pipeline.pools_prompt
            && pipeline.steps_after_pooling().iter().all(|step| *step == Module::Normalize);
        let is_covered = pipeline.pooling.is_empty() || (is_pooled && only_pools);
        if !is_covered {
            refuse!(
                Unsupported,
                "its model.onnx lacks steps that modules.json lists; move it to {ONNX_FILE}, where they are added"
            );
        }
        let config = read_json_or_default(&path.join(CONFIG_FILE))?;
        let task = if is_whole || is_pooled { Task::Embedding } else { task_of(&config) };
        Ok((TextSettings::read(path, path, &config, true)?, task))
    }

    pub fn task(&self) -> Task {
        if self.pipeline.pooling.is_empty() { task_of(&self.config) } else { Task::Embedding }
    }

    pub fn text_settings(&self) -> Result<TextSettings> {
        TextSettings::read(&self.path, &self.pipeline.transformer, &self.config, self.pipeline.pools_prompt)
    }

    pub fn padding_id(&self) -> i64 {
        self.config.pad_token_id.unwrap_or(0).max(0)
    }

    /// Returns the most tokens that the model's config allows for.
    pub fn positions(&self) -> Option<u64> {
        self.config.max_position_embeddings.and_then(|count| u64::try_from(count).ok())
    }

    pub fn has_export(&self) -> bool {
        exists(&self.path.join(ONNX_FILE))
    }

    /// Returns the folder's pooling, or else the one that sentence-transformers would choose.
    fn pooling(&self) -> Vec<Mode> {
        let is_causal = self.config.has_class("ForCausalLM") && self.config.is_causal != Some(false);
        match &self.pipeline.pooling[..] {
            [] if is_causal => vec![Mode::Last],
            [] => vec![Mode::Mean],
            modes => modes.to_vec(),
        }
    }

    /// Builds the graph in this type, or else in the one that the model was saved in. The error has the reason
    /// `Unsupported` if the folder is sound, and only needs something that is not built in.
    pub fn build(&self, dtype: Option<DType>) -> Result<Built> {
        let config = &self.config;
        let architecture = architectures::of(config)?;
        if self.task() == Task::Other {
            refuse!(Unsupported, "only heads that classify a whole text are built in");
        }
        if exists(&self.pipeline.transformer.join("adapter_config.json")) {
            refuse!(Unsupported, "adapters are not built in, so merge this one into its model");
        }
        let checkpoint = Checkpoint::open(&self.pipeline.transformer)?;
        let (module, words) = architecture.names();
        let words = format!("{words}.weight");
        let module = (!checkpoint.has(&words)).then_some(module);
        let stored = checkpoint.get(&module.map_or(words.clone(), |module| format!("{module}.{words}")))?;
        let dtype = dtype.or(config.dtype()).unwrap_or(stored.spec.dtype());

        let builder = GraphBuilder::default();
        let weights = RefCell::default();
        let tokens = Tokens::declare(&builder);
        let top = Network::new(&builder, dtype, &checkpoint, &weights);
        let base = module.map_or(top.clone(), |module| top.within(module));
        let (hidden, mut vocabulary) = architecture.encode(&base, config, &tokens)?;
        if self.task() == Task::Embedding {
            vocabulary.unpooled_id = None;
            let pooled = self.pooling().into_iter().map(|mode| pool(&top, &tokens, hidden, mode));
            let joined = builder.op("Concat", Vec::from_iter(pooled)).with("axis", 1);
            modules::finish(&builder, &self.pipeline.steps_after_pooling(), joined, &weights)?;
        } else {
            architecture.classify(&top, config, &tokens, hidden)?.output("logits");
        }
        Ok(Built { definition: builder.definition(), weights: weights.take(), vocabulary, dtype })
    }

    /// Reads the folder's ONNX export. That of an embedder gets the folder's pooling, and the modules after it.
    pub fn import(&self) -> Result<Model> {
        let model = Model::from_onnx(self.path.join(ONNX_FILE), true)?;
        let has_output = |name: &&str| model.definition.outputs.iter().any(|output| output == name);
        let token_output = TOKEN_OUTPUTS.into_iter().find(has_output);
        // Any other output with three axes could be the logits of each token, whose mean is no embedding.
        let needs_pooling = self.task() == Task::Embedding
            && token_output.is_some()
            && !has_output(&SENTENCE_OUTPUT)
            && model.definition.inputs.iter().any(|input| input.name == "input_ids");
        if self.pipeline.pooling.is_empty() && !needs_pooling {
            return Ok(model);
        }
        let method = match self.pooling()[..] {
            [Mode::Mean] if self.pipeline.pools_prompt => PoolingMethod::Mean,
            [Mode::First] if self.pipeline.pools_prompt => PoolingMethod::First,
            [Mode::Last] => PoolingMethod::Last,
            _ => refuse!(
                Unsupported,
                "an ONNX export can be pooled only by its first token, its last, or the mean of all; export the whole model as model.onnx"
            ),
        };
        let Pooling { output, mask, .. } = self.chosen_pooling.clone().unwrap_or_default();
        let output = output.or(token_output.map(str::to_owned));
        let pooling = Pooling { method, normalize: false, output, mask };
        modules::append_to(model.with_pooling(&pooling)?, &self.pipeline.steps_after_pooling())
    }
}

fn task_of(config: &Config) -> Task {
    if config.has_class("ForSequenceClassification") {
        let labels = config
            .id2label
            .iter()
            .flatten()
            .zip(0..)
            .take_while(|&((&class, _), position)| class == position);
        return Task::Classification {
            labels: labels.map(|((_, label), _)| plain(label)).collect(),
            scores: match config.problem_type.as_deref() {
                Some("multi_label_classification") => Scores::EachClassByItself,
                Some("regression") => Scores::Quantities,
                _ => Scores::OneOfTheClasses,
            },
        };
    }
    if OTHER_HEADS.iter().any(|head| config.has_class(head)) { Task::Other } else { Task::Embedding }
}

//! Reads a version's files into a model, and applies its config.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use telegpu_graph::{DType, Graph, GraphDef, Quoted, Reason, Result, printable, refuse};
use telegpu_hub::{Built, HubFolder, ONNX_FILE, SENTENCE_OUTPUT, SPAN, Task, UNNORMALIZED};
use telegpu_onnx::PoolingMethod;
use telegpu_runtime::settings::Limits;

use crate::config::{Batching, ModelConfig, Padding, USUAL_BATCH_SIZE};
use crate::folder::{ModelVersion, Source};
use crate::layout::Extent;
use crate::model::{Model, Parts};
use crate::text_model::{IDS, MASK, TextModel, TextSource};
use crate::weight::Weight;

const USUAL_PACKED_TEXTS: u64 = 256;
const USUAL_PACKED_TOKENS: u64 = 16_384;
const SHORTEST_PADDING: u64 = 16;

/// A model as it is to be served and, if its config makes it less precise, the same model without that, for comparison.
type Forms = (Model, Option<Model>);

struct Reader<'a> {
    name: String,
    version: u64,
    config: ModelConfig,
    limits: &'a Limits,
}

/// This blocks while the files are read.
pub fn read(ModelVersion { name, version, model, config }: ModelVersion, limits: &Limits) -> Result<Forms> {
    let source = model?;
    let reader = Reader { name, version, config: config.read()?, limits };
    match source {
        Source::Onnx(file) => reader.onnx_file(&file),
        Source::Hub(folder) => reader.hub_folder(&folder),
    }
}

impl Reader<'_> {
    fn onnx_file(&self, file: &Path) -> Result<Forms> {
        let mut exported = telegpu_onnx::Model::from_onnx(file, true)?;
        if let Some(pooling) = &self.config.pooling {
            let has_one_input = exported.definition.inputs.len() == exported.weights.len() + 1;
            if pooling.method == PoolingMethod::Mean && has_one_input && self.config.padding.is_some() {
                refuse!(
                    InvalidRequest,
                    "the model has no mask beside its input, so a mean would count the padding; remove [padding]"
                );
            }
            exported = exported.with_pooling(pooling)?;
        }
        let mut configs = vec![self.config.clone()];
        // Triton batches models whose shapes do not show that they may be, and those still work unbatched.
        if self.config.is_batching_inherited {
            let mut unbatched = ModelConfig { batching: None, ..self.config.clone() };
            unbatched.ignored.push("max_batch_size (the model's shapes do not allow batches)".to_owned());
            configs.push(unbatched);
        }
        let (mut model, baseline) = self.imported(exported, &configs)?;
        // A model of this kind is served for its tensors, whatever is wrong with the files beside it.
        if let Some(folder) = file.parent().filter(|_| file.ends_with("model.onnx")) {
            let is_whole = model.graph.output_names().any(|name| name == SENTENCE_OUTPUT);
            let beside = HubFolder::beside_export(folder, is_whole, self.config.pooling.is_some());
            let source = beside.map(|(settings, task)| TextSource { settings, task, positions: None });
            model.text = source.and_then(|source| text_of(&model, source));
        }
        Ok((model, baseline))
    }

    fn hub_folder(mut self, path: &Path) -> Result<Forms> {
        let folder = HubFolder::open(path, self.config.pooling.clone())?;
        let source = TextSource {
            settings: folder.text_settings()?,
            task: folder.task(),
            positions: folder.positions(),
        };
        if source.settings.may_expect_chat {
            tracing::warn!("{} has a chat template, into which its texts are not put", Quoted(&self.name));
        }
        self.config.hidden_output = Some(UNNORMALIZED);
        if let Task::Classification { labels, .. } = &source.task {
            self.config.labels.entry("logits".to_owned()).or_insert_with(|| labels[..].into());
        }
        let (mut model, baseline) = match folder.build(self.config.precision) {
            Ok(built) => self.built(&folder, built)?,
            Err(error) if error.reason() != Reason::Unsupported => return Err(error),
            Err(error) if folder.has_export() => {
                let name = Quoted(&self.name);
                tracing::info!("{name} is served from its {ONNX_FILE}, since {}", printable(error.message()));
                self.export(&folder, &source)?
            }
            Err(error) => refuse!(
                Unsupported,
                "{error}. An export in the folder, as {ONNX_FILE}, would be served instead"
            ),
        };
        model.text = match text_of(&model, source) {
            // An export may be of any model, and is then served for its tensors alone.
            Err(error) if model.layout.is_packed || error.reason() != Reason::Unsupported => {
                return Err(error);
            }
            text => text,
        };
        Ok((model, baseline))
    }

    fn built(&self, folder: &HubFolder, built: Built) -> Result<Forms> {
        if self.config.padding.is_some() {
            refuse!(InvalidRequest, "this model's texts are packed, and need no padding; remove [padding]");
        }
        let largest = Extent {
            rows: self.config.max_batch_texts.unwrap_or(USUAL_PACKED_TEXTS),
            length: self.config.max_batch_tokens.unwrap_or(USUAL_PACKED_TOKENS),
        };
        let prepare = |Built { definition, weights, vocabulary, dtype }: Built| {
            let weights = weights.into_iter().map(|weight| Weight::Stored(Arc::new(weight))).collect();
            let config = ModelConfig { precision: Some(dtype), ..self.config.clone() };
            Model::packed(self.parts(config, self.checked(&definition)?, weights), vocabulary, largest)
        };
        let is_narrowed = built.dtype != DType::F32 && built.dtype != folder.build(None)?.dtype;
        let baseline = is_narrowed.then(|| prepare(folder.build(Some(DType::F32))?)).transpose()?;
        Ok((prepare(built)?, baseline))
    }

    /// An export that takes masked texts is batched and padded without being asked, if its shapes allow that.
    fn export(&self, folder: &HubFolder, source: &TextSource) -> Result<Forms> {
        let exported = folder.import()?;
        let mut configs = vec![self.config.clone()];
        if [IDS, MASK].iter().all(|&name| exported.definition.inputs.iter().any(|input| input.name == name)) {
            let longest =
                self.config.text.max_length.or(source.settings.max_length).unwrap_or(SPAN).min(SPAN);
            let powers = (0..).map(|power| SHORTEST_PADDING << power).take_while(|&length| length < longest);
            let values = BTreeMap::from([(IDS.to_owned(), folder.padding_id() as f64)]);
            let mut bucketed = self.config.clone();
            bucketed.batching.get_or_insert(Batching { max_batch_size: USUAL_BATCH_SIZE });
            bucketed.padding.get_or_insert(Padding {
                axis: 1,
                lengths: powers.chain([longest]).collect(),
                values,
            });
            configs.insert(0, bucketed);
        }
        self.imported(exported, &configs)
    }

    /// The model gets the first of the configs that its shapes allow.
    fn imported(&self, exported: telegpu_onnx::Model, configs: &[ModelConfig]) -> Result<Forms> {
        if self.config.max_batch_tokens.is_some() {
            refuse!(InvalidRequest, "an ONNX model's batches are filled by rows; remove max_batch_tokens");
        }
        let prepare = |mut model: telegpu_onnx::Model| {
            let graph = self.checked(&model.definition)?;
            let weights = graph.inputs().iter().filter_map(|input| model.weights.remove(&input.name));
            let weights = Vec::from_iter(weights.map(Weight::Held));
            let with =
                |config: &ModelConfig| Model::new(self.parts(config.clone(), graph.clone(), weights.clone()));
            configs[1..].iter().fold(with(&configs[0]), |outcome, config| outcome.or_else(|_| with(config)))
        };
        match self.config.precision {
            None => Ok((prepare(exported)?, None)),
            Some(DType::F32) => Ok((prepare(exported.with_precision(DType::F32)?)?, None)),
            Some(dtype) => Ok((prepare(exported.clone().with_precision(dtype)?)?, Some(prepare(exported)?))),
        }
    }

    fn checked(&self, definition: &GraphDef) -> Result<Arc<Graph>> {
        let nodes = definition.node_count();
        let limit = self.limits.max_nodes.get();
        if nodes > limit {
            refuse!(
                LimitExceeded,
                "the model has {nodes} nodes, and the limit is {limit}; raise --max-nodes"
            );
        }
        Graph::check(definition).map(Arc::new)
    }

    fn parts(&self, config: ModelConfig, graph: Arc<Graph>, weights: Vec<Weight>) -> Parts {
        Parts { name: self.name.clone(), version: self.version, config, graph, weights }
    }
}

fn text_of(model: &Model, mut source: TextSource) -> Result<Arc<TextModel>> {
    source.positions = model.sequence.longest.or(source.positions);
    let outputs = model.concretize(model.sequence.short).map(|concrete| concrete.output_specs(&model.graph));
    TextModel::new(source, &model.config, &model.layout, &outputs.unwrap_or_default()).map(Arc::new)
}
